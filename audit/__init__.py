"""Attacks on the shipped mechanisms, which give lower bounds on ε. Run them with `python -m audit`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from audit.bounds import clopper_pearson_bound, gaussian_dp_bound, one_run_bound

__all__ = ["clopper_pearson_bound", "gaussian_dp_bound", "one_run_bound"]


def __getattr__(name: str) -> Any:
    """SciPy is imported on first use, so that the command's help is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'audit' has no attribute {name!r}")
    from audit import bounds

    return getattr(bounds, name)
