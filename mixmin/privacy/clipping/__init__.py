"""Sums of per-unit clipped gradients."""

from mixmin.privacy.clipping.check import ModelCheck, check_model
from mixmin.privacy.clipping.clipper import Batch, Clipper, Loss, clipped_gradient_sum

__all__ = ["Batch", "Clipper", "Loss", "ModelCheck", "check_model", "clipped_gradient_sum"]
