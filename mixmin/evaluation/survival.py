"""The metrics of risks at some horizons, under censoring. Labels are a follow-up and whether the event ended
it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from mixmin.evaluation.bootstrap import Array, Estimate, Z, bootstrap, ratio, tally
from mixmin.evaluation.calibration import decision_curve, groups_by_risk, rounded
from mixmin.evaluation.measure import Entries, HeldOut, Publish, Scored

_RISK_GROUPS = ("Lowest third", "Middle third", "Highest third")
_CURVE_POINTS, _MOST_RESAMPLES = 80, 2000
_AT_A_HORIZON = ("brier", "null_brier", "mean_risk", "observed_risk")


@dataclass(frozen=True)
class Concordance:
    horizons: tuple[float, ...]
    headline = "c_index"
    higher_is_better = True

    def assess(self, scored: Scored, held_out: HeldOut, resamples: int) -> tuple[Entries, Estimate]:
        concordance, at_horizons = self.parts(scored), _at_horizons(scored, np.array(self.horizons))
        found = bootstrap(
            lambda counts: {"c_index": concordance(counts), **at_horizons(counts)},
            scored.num_units,
            min(resamples, _MOST_RESAMPLES),
        )
        horizons = {
            f"{time:g}": {
                "metrics": {name: found[name][at].as_json() for name in _AT_A_HORIZON},
                "decision_curve": decision_curve(
                    scored.outputs[:, at],
                    partial(_risk_of, scored.labels, time),
                ),
                **calibration,
            }
            for at, (time, calibration) in enumerate(
                zip(self.horizons, self.calibration(scored).values(), strict=True)
            )
        }
        metrics = {"c_index": found["c_index"][0].as_json(), "brier": found["brier"].macro().as_json()}
        entries = {"c_index": metrics["c_index"]["value"], "metrics": metrics, "horizons": horizons}
        return entries | {
            "num_events": int(scored.labels[:, 1].sum()),
            "risk_groups": self._curves(scored),
        }, found["c_index"]

    def calibration(self, scored: Scored) -> dict[str, Entries]:
        def points(risks: Array, time: float) -> list[list[float]]:
            groups = (
                (risks[own].mean(), *kaplan_meier(scored.labels[own], time))
                for own in groups_by_risk(risks, 50)
            )
            return [rounded(point) for point in groups if np.isfinite(point).all()]

        pairs = zip(scored.outputs.T, self.horizons, strict=True)
        return {f"{time:g}": {"calibration": points(risks, time)} for risks, time in pairs}

    def parts(self, scored: Scored) -> Callable[[Array], Array]:
        """Harrell's C. The records that outlast an event are a few blocks of a list by time, and each block
        is sorted by risk."""
        times, events = scored.labels.T
        order = np.lexsort((events, -times))
        times, events, owners = times[order], events[order] == 1, scored.owners[order]
        ranks, count = np.unique(scored.outputs[order, -1], return_inverse=True)[1], len(order)
        key = 2 * np.unique(-times, return_inverse=True)[1] + events
        cases = np.flatnonzero(events)
        later, levels = np.searchsorted(key, key[cases]), []
        for level in range(count.bit_length()):
            keys, asked = (np.arange(count) >> level) * count + ranks, np.flatnonzero(later >> level & 1)
            within, start = np.argsort(keys), ((later[asked] >> level) - 1) * count
            ends = (start, start + ranks[cases[asked]], start + ranks[cases[asked]] + 1)
            levels.append(
                (owners[within], owners[cases[asked]], *(np.searchsorted(keys[within], end) for end in ends))
            )

        def statistic(counts: Array) -> Array:
            def totals(rows: Array) -> Array:
                return np.cumsum(np.pad(counts[rows], ((1, 0), (0, 0))), axis=0, dtype=np.float64)

            right = np.zeros(counts.shape[1])
            for rows, asking, start, lower, tied in levels:
                own = totals(rows)
                right += (counts[asking] * ((own[lower] + own[tied]) / 2 - own[start])).sum(axis=0)
            return ratio(right, (counts[owners[cases]] * totals(owners)[later]).sum(axis=0))[None]

        return statistic

    def part_names(self) -> tuple[str, ...]:
        return ()

    def evidence(self, scored: Scored) -> Array:
        return np.array([len(np.unique(scored.owners[scored.labels[:, 1] == 1]))])

    def probe(self, training: Callable[[], tuple[Array, Array]]) -> None:
        return None

    def publisher(self, public_outputs: Array, expected_units: float | None) -> Publish:
        raise NotImplementedError  # The config refuses to ask for it.

    def _curves(self, scored: Scored) -> dict[str, Entries]:
        risks, times = scored.outputs[:, -1], np.linspace(0, self.horizons[-1], _CURVE_POINTS)
        ends = pairwise([-1, *np.quantile(risks, (1 / 3, 2 / 3)), 1])
        groups = {
            name: (low < risks) & (risks <= high)
            for name, (low, high) in zip(_RISK_GROUPS, ends, strict=True)
        }
        return {
            name: {
                "num_records": int(own.sum()),
                "observed": [
                    rounded((time, risk))
                    for time in times
                    if np.isfinite(risk := kaplan_meier(scored.labels[own], time)[0])
                ],
                "predicted": [
                    *map(rounded, zip(self.horizons, scored.outputs[own].mean(axis=0), strict=True))
                ],
            }
            for name, own in groups.items()
            if own.any()
        }


def kaplan_meier(labels: Array, time: float) -> tuple[float, float, float]:
    """The risk by `time`, and Greenwood's interval. It is NaN once nobody is followed any more."""
    times, events = labels.T
    distinct, cases = np.unique(times[(events == 1) & (times <= time)], return_counts=True)
    at_risk = len(times) - np.searchsorted(np.sort(times), distinct)
    spared = float(np.prod(1 - cases / at_risk))
    if not len(times) or (times.max() < time and spared):
        return np.nan, np.nan, np.nan
    error = Z * spared * float(np.sqrt((cases / at_risk / np.maximum(at_risk - cases, 1)).sum()))
    return 1 - spared, max(1 - spared - error, 0), min(1 - spared + error, 1)


def _risk_of(labels: Array, time: float, chosen: Array) -> float:
    return kaplan_meier(labels[chosen], time)[0]


def _at_horizons(scored: Scored, horizons: Array) -> Callable[[Array], dict[str, Array]]:
    """The Brier score weights each known outcome by the chance that it was not censored (Graf et al.,
    1999)."""
    times, events = scored.labels.T
    distinct, places = np.unique(times, return_inverse=True)
    passed, shape = np.searchsorted(distinct, horizons, side="right"), (len(distinct), scored.num_units)

    def by_time(values: Array) -> Array:
        return tally(places, scored.owners, shape, values.astype(np.float64))  # type: ignore[no-any-return]

    tallies = by_time(events), by_time(1 - events)
    terms = [
        (by_time(events * (1 - risks) ** 2), by_time(risks**2), by_time(risks)) for risks in scored.outputs.T
    ]

    def statistic(counts: Array) -> dict[str, Array]:
        cases, censored = (own @ counts for own in tallies)
        at_risk = np.cumsum((cases + censored)[::-1], axis=0)[::-1]
        spared, followed = (
            np.cumprod(np.pad(1 - lost / np.maximum(among, 1), ((1, 0), (0, 0)), constant_values=1), axis=0)
            for lost, among in ((cases, at_risk), (censored, at_risk - cases))
        )
        weights, rows = 1 / np.maximum(followed, 1e-12), []
        for end, (missed, alarmed, risks) in zip(passed, terms, strict=True):
            squares = ((missed @ counts)[:end] * weights[:end]).sum(axis=0) + (alarmed @ counts)[end:].sum(
                axis=0
            ) * weights[end]
            mean, observed = (risks @ counts).sum(axis=0) / at_risk[0], 1 - spared[end]
            rows.append([squares / at_risk[0], observed * (1 - observed), mean, observed])
        return dict(zip(_AT_A_HORIZON, np.swapaxes(rows, 0, 1), strict=True))

    return statistic
