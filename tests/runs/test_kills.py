"""A job that is killed at any rename or ledger write leaves a true statement, and nothing is paid twice."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import mixmin
from mixmin.errors import Outdated
from mixmin.privacy.ledger import Ledger
from tests.runs.test_statement import card
from tests.tiny import configure

pytestmark = pytest.mark.slow

QUICK = {"pretrain__steps": 0, "finetune__steps": 1}


def states_during(job, folder, into):
    """Copies of the run and the ledger as a kill would leave them, which runs no `finally`."""
    states = []

    def watch(patch, owner, name):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            place = arguments[0].path if owner is Ledger else arguments[0]
            if place.is_relative_to(folder) and "cache" not in place.parts:
                states.append(shutil.copytree(folder, into / str(len(states))))
            return original(*arguments, **options)

        patch.setattr(owner, name, watched)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename"):
            watch(patch, Path, name)
        for name in ("charge", "finish", "abandon"):
            watch(patch, Ledger, name)
        job()
    return states


def assert_stated(release):
    """No file in the release has cost more than the statement beside it says."""
    files = [*release.glob("weights.json"), *release.glob("*/lineage.json")]
    costs = [origin["epsilon"] for file in files for origin in json.loads(file.read_text())["lineage"]]
    if costs:
        statement = json.loads((release / "privacy.json").read_text())
        assert max(costs) <= statement["epsilon"]
        names = {mechanism["name"] for mechanism in statement["mechanisms"]}
        assert "finetune" in names or not (release / "model").exists()
    if (release / "README.md").exists():
        assert (release / "model").exists() == ("# A multilabel model" in card(release))
        assert f"ε = {statement['epsilon']:g}," in card(release)


@pytest.mark.parametrize(
    ("before", "after", "again_with_rerun"),
    [(None, 1, False), (8, 0.1, False), (1, 1, True)],
    ids=["first run", "rerun with a smaller ε", "rerun of an unchanged run"],
)
def test_a_kill_at_any_write_costs_nothing(fresh, tmp_path_factory, before, after, again_with_rerun):
    if before:
        mixmin.run(configure(fresh, privacy__epsilon=before, **QUICK))

    def job(folder, rerun):
        return mixmin.run(configure(folder / "run.yaml", privacy__epsilon=after, **QUICK), rerun=rerun)

    states = states_during(
        lambda: job(fresh.parent, rerun=bool(before)), fresh.parent, tmp_path_factory.mktemp("states")
    )
    assert len(states) > 20
    for state in states:
        assert_stated(state / "run/release")
        release = None
        if not again_with_rerun:
            with suppress(Outdated if before else ()):
                release = job(state, rerun=False)
        release = release or job(state, rerun=True)
        assert_stated(release)
        charges = Ledger(state / "ledger.sqlite").charges("tiny")
        assert [charge.stage for charge in charges] == ["learn_weights", "finetune"] * (2 if before else 1)
        assert all(charge.output and not charge.key for charge in charges)
        assert {"README.md", "backbone", "model"} <= {path.name for path in release.iterdir()}
