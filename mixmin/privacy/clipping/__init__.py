"""Sums of per-unit clipped gradients, at nearly the cost of a plain backward pass.

Read `clipper` for the guarantee. `one_pass` is the fast path (ghost clipping with book-keeping): `tracer`
taps each call in which a parameter meets records, `rules` gives the per-unit gradients of such a call, as
Opacus's grad samplers do for a module, and `gradients` takes their norms and sums. `probe` and `mixing`
decide whether a model may take that path; if not, its units go through autograd one at a time. `state` keeps
records from staying behind in the model, `kernels` keeps away from torch's faulty ones, and `check` tries
all of this on public records.
"""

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
    "sound_backward",
]
