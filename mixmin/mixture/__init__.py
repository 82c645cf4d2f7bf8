"""Mixture weights: learned privately, solved exactly, and capped."""

from mixmin.mixture.caps import cap_weights
from mixmin.mixture.exact import exact_optimum, mixture_loss
from mixmin.mixture.learner import Rule, descend, plan_learner
from mixmin.mixture.scores import Likelihood
from mixmin.mixture.standalone import Mixture, learn_mixture

__all__ = [
    "Likelihood",
    "Mixture",
    "Rule",
    "cap_weights",
    "descend",
    "exact_optimum",
    "learn_mixture",
    "mixture_loss",
    "plan_learner",
]
