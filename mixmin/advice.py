"""What `mixmin check` says of the mixture. It follows from the config and the public sources alone."""

from __future__ import annotations

from mixmin.config.schema import Config
from mixmin.data.sources import Sources
from mixmin.mixture.share import SHARES


def advice_in_words(config: Config, sources: Sources, automatic_share: float | None) -> list[str]:
    mixture, lines = config.mixture, []
    if sources.offered.sum(axis=1).max() == 1:
        return [
            "No output has more than one source, so there is nothing to learn: use --mixture.method uniform."
        ] * (mixture.method == "learned")
    if automatic_share is not None:
        whole = "the units" if config.privacy.composition == "parallel" else "μ²"
        lines.append(f"split.weights: auto gives the weights {automatic_share:.0%} of {whole}.")
        if config.private.num_units is None:
            lines.append("It chooses better with private.num_units, a rough public count.")
        elif automatic_share <= SHARES[0]:
            lines.append("More would cost finetuning more than the weights would gain.")
    elif mixture.method == "learned":
        lines.append(
            "Recommended: --privacy.composition sequential --split.weights auto, which divides the budget by "
            "a forecast from public data."
        )
    if mixture.prior == "uniform" and _by_name_is_informative(sources):
        lines.append(
            "Some sources have the names of your classes: --mixture.prior by_name uses that at no cost."
        )
    return lines


def _by_name_is_informative(sources: Sources) -> bool:
    """Whether the by_name prior differs from the uniform one for most outputs."""
    count = sources.namesakes.sum(axis=1)
    return bool(((count > 0) & (count < sources.offered.sum(axis=1))).mean() >= 0.5)
