"""DP-SGD for those who bring their own model and data: in their own loop, or in a transformers Trainer."""
