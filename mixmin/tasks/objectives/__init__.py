"""What a model predicts: the targets, the loss, the likelihood under a proxy, and the metrics."""
