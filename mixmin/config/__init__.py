"""The config. Nothing here imports torch, so that help and mistakes are quick."""

from mixmin.config.load import load_config
from mixmin.config.schema import Config

__all__ = ["Config", "load_config"]
