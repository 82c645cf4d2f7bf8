"""Cheap models of public sources, which score records by their likelihood. Nothing here imports mixmin."""

from proxies.base import Inputs, Proxy

__all__ = ["Inputs", "Proxy"]
