"""Learn privately which public data to pretrain on, then finetune with differential privacy."""

__version__ = "0.1.0"
