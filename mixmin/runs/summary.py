"""The guarantee on one page, for a reader who is no engineer, such as a data protection officer."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

import mixmin
from mixmin.data.units import unit_in_words
from mixmin.privacy.statement import Statement, round_up
from mixmin.runs.card import WITHDRAWAL
from mixmin.runs.folder import WEIGHTS
from mixmin.runs.run import Run


def summary(run: Run, statement: Statement) -> str:
    release, private = run.folder.release, run.config.private
    files = sorted(run.model.rglob("*.safetensors")) if run.model.exists() else release.glob(WEIGHTS)
    environment = Environment(
        loader=PackageLoader("mixmin.runs", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"short": "{:g}".format, "round_up": round_up}
    return environment.get_template("summary.jinja").render(
        statement=statement,
        curve=statement.trade_off,
        odds=math.exp(min(statement.whole[0], 700)),
        as_is=str,
        name=private.name,
        person=private.unit_name or unit_in_words(statement.unit),
        product="model" if run.model.exists() else "mixture weights",
        hashes={file.relative_to(release).as_posix(): _sha256(file) for file in files},
        withdrawal=WITHDRAWAL if private.exclude else "",
        version=mixmin.__version__,
    )


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
