"""Documents: their tokenizer, their public sources and their models."""
