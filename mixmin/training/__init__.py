"""The one training loop, what feeds it gradients, and the processes that share it."""
