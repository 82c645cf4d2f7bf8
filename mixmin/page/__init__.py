"""The report's page. It has no script and fetches nothing, and every name on it is escaped."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date

from jinja2 import Environment, PackageLoader, StrictUndefined

import mixmin
from mixmin.evaluation import wording
from mixmin.evaluation.subgroups import FEWEST_CASES, FEWEST_UNITS
from mixmin.page import attacks, comparison, drawing
from mixmin.page.runs import EvaluatedRun
from mixmin.privacy.statement import membership_risk, round_up
from mixmin.progress import duration


def render(runs: Sequence[EvaluatedRun]) -> str:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "plain": wording.plain,
        "as_range": wording.as_range,
        "with_range": wording.with_range,
        "p_value": wording.p_value,
        "count": "{:,}".format,
        "short": "{:g}".format,
        "round_up": round_up,
        "duration": duration,
    }
    environment.globals |= {
        "names": wording.METRIC_NAMES,
        "few_cases": wording.FEW_CASES,
        "fewest_units": FEWEST_UNITS,
        "fewest_cases": FEWEST_CASES,
        "title_of": wording.title_of,
        "membership_risk": membership_risk,
        "what_it_bought": wording.what_it_bought,
        "drawing": drawing,
        "attacks": attacks,
    }
    return environment.get_template("report.jinja").render(
        runs=runs,
        pairs=[comparison.pair(runs[0], other) for other in runs[1:]],
        sweeps=comparison.against_epsilon(runs),
        correlations=comparison.correlations(runs),
        version=mixmin.__version__,
        today=date.today().isoformat(),
    )
