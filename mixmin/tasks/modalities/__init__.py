"""What a model is given: how inputs are read, and how models of them are built and exported."""
