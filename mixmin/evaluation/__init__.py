"""How good a model is, for whom, and why not better. All of it is outside the guarantee but `published`."""

from mixmin.evaluation.bootstrap import Estimate
from mixmin.evaluation.language import bootstrap_perplexity
from mixmin.evaluation.ranking import auroc, bootstrap_auroc, macro_auroc

__all__ = ["Estimate", "auroc", "bootstrap_auroc", "bootstrap_perplexity", "macro_auroc"]
