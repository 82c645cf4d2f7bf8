"""Sums of per-unit clipped gradients, at nearly the cost of a plain backward pass.

Read `clipper` for the guarantee. `apart` computes records side by side, each as if it were alone. `one_pass`
is the fast path on top of it (ghost clipping with book-keeping): `tracer` taps each call in which a parameter
meets records, `rules` gives the per-unit gradients of such a call, as Opacus's grad samplers do for a module,
and `gradients` takes their norms and sums. `state` and `dropout` keep one pass from bearing on the next,
`precision` and `kernels` settle how it is rounded, and `check` and `coupling` refuse beforehand a model that
would not be trained as it was written.
"""

from mixmin.privacy.clipping.apart import each_record
from mixmin.privacy.clipping.check import ModelCheck, check_model
from mixmin.privacy.clipping.clipper import Clipper, Part, clipped_gradient_sum
from mixmin.privacy.clipping.kernels import sound_backward
from mixmin.privacy.clipping.model_loss import Batch, Loss

__all__ = [
    "Batch",
    "Clipper",
    "Loss",
    "ModelCheck",
    "Part",
    "check_model",
    "clipped_gradient_sum",
    "each_record",
    "sound_backward",
]
