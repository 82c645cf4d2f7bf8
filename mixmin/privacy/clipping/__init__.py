"""Sums of per-unit clipped gradients, at nearly the cost of a plain backward pass.

Read `clipper` for the guarantee. `one_pass` is the fast path: `tracer` finds where parameters meet records,
`rules` gives the units' gradients there, and `gradients` takes their norms and sums. `probe` and `mixing`
decide whether a model may take that path; if not, its units go through autograd one at a time.
"""

from mixmin.privacy.clipping.check import ModelCheck, check_model
from mixmin.privacy.clipping.clipper import Clipper, clipped_gradient_sum
from mixmin.privacy.clipping.objective import Batch, Loss

__all__ = ["Batch", "Clipper", "Loss", "ModelCheck", "check_model", "clipped_gradient_sum"]
