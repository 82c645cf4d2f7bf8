"""Learn privately which public data to pretrain on, then finetune with differential privacy.

The single stages are `mixmin.learn_weights.learn_weights`, `mixmin.pretrain.pretrain` and
`mixmin.finetune.finetune`, and after them come `mixmin.evaluate.evaluate` and `mixmin.report.report`.
They and the names below are the public interface; all else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "DPSGD",
    "Config",
    "InputError",
    "PrivacyRefusal",
    "PrivateClassifier",
    "PrivateRegressor",
    "PrivateSurvival",
    "PrivateTrainer",
    "clipped_gradient_sum",
    "learn_mixture",
    "load_config",
    "merge",
    "run",
    "update",
]

if TYPE_CHECKING:
    from mixmin.config import Config, load_config
    from mixmin.errors import InputError, PrivacyRefusal
    from mixmin.estimators import PrivateClassifier, PrivateRegressor, PrivateSurvival
    from mixmin.merging import merge
    from mixmin.mixture import learn_mixture
    from mixmin.own_loop.dp_sgd import DPSGD
    from mixmin.own_loop.trainer import PrivateTrainer
    from mixmin.pipeline import run
    from mixmin.privacy.clipping import clipped_gradient_sum
    from mixmin.updating import update

# Imported on first use, since torch takes seconds and `--help` needs none of it.
_HOMES = {
    "Config": "config",
    "DPSGD": "own_loop.dp_sgd",
    "InputError": "errors",
    "PrivacyRefusal": "errors",
    "PrivateClassifier": "estimators",
    "PrivateRegressor": "estimators",
    "PrivateSurvival": "estimators",
    "PrivateTrainer": "own_loop.trainer",
    "clipped_gradient_sum": "privacy.clipping",
    "learn_mixture": "mixture",
    "load_config": "config",
    "merge": "merging",
    "run": "pipeline",
    "update": "updating",
}
_STAGES = ("learn_weights", "pretrain", "finetune", "evaluate", "report")


def __getattr__(name: str) -> Any:
    if name in _STAGES:
        return import_module(f"mixmin.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mixmin' has no attribute {name!r}")
    return getattr(import_module(f"mixmin.{_HOMES[name]}"), name)
