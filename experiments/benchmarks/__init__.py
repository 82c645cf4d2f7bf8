"""Time and memory, on made-up records."""
