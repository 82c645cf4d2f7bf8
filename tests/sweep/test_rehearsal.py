import json

import pytest

from mixmin.cli import main
from mixmin.errors import InputError
from mixmin.sweep.grid import read_grid
from mixmin.sweep.training import CandidateTrainer

pytestmark = pytest.mark.slow


def results(config):
    return json.loads((config.parent / "run" / "rehearsal" / "sweep.json").read_text())


def test_a_rehearsal_needs_no_private_data_and_leaves_the_ledger_alone(config, sweep, capsys):
    (config.parent / "private.parquet").unlink()
    arguments = ("--grid", "finetune.learning_rate=300,0.01", "privacy.epsilon=1,inf")
    assert sweep(*arguments) == 0
    best = min(results(config)["candidates"], key=lambda candidate: candidate["loss"])["settings"]
    rate = best["finetune.learning_rate"]
    assert f"The best: --finetune.learning_rate {rate} --privacy.epsilon inf" in capsys.readouterr().out
    assert not (config.parent / "ledger.sqlite").exists()
    assert {path.name for path in (config.parent / "run").iterdir()} == {"rehearsal", "private"}
    assert [path.name for path in (config.parent / "run/private").iterdir()] == ["lock"]
    assert not list((config.parent / "run").rglob("release"))
    first = results(config)
    assert sweep(*arguments) == 0
    assert capsys.readouterr().err.count("finetuned already") == 4
    assert results(config) == first


@pytest.mark.parametrize("num_units", [20, 300])
def test_stand_ins_have_the_declared_size_and_are_held_apart(config, sweep, monkeypatch, num_units):
    seen, losses = [], CandidateTrainer.losses

    def spy(self, entry, records):
        with self.open(entry.model) as run:
            public = {content for domain in run.task.public.domains for content in domain.contents}
            seen.append((public, set(run.private_data.records.contents), set(records(run).contents)))
            assert len(run.private_data.records.units()[0]) == num_units
        return losses(self, entry, records)

    monkeypatch.setattr(CandidateTrainer, "losses", spy)
    twice = (
        "--public.again.path",
        str(config.parent / "public.parquet"),
        "--public.again.split_by",
        "labels",
    )
    assert sweep("--grid", "seed=1,2", "--private.num_units", str(num_units), *twice) == 0
    assert seen[0] == seen[1]
    assert all(seen[0])
    assert sum(map(len, seen[0])) == len(set.union(*seen[0])) == 200


def test_a_rehearsal_needs_the_number_of_units(sweep, capsys):
    assert sweep("--grid", "seed=1,2", "--private.num_units", "null") == 2
    assert "private.num_units" in capsys.readouterr().err


def test_a_grid_comes_from_flags_and_files(tmp_path):
    (tmp_path / "grid.yaml").write_text("finetune:\n  steps: [1, 2]\nmodel.args: [{width: 4}]\n")
    assert read_grid([str(tmp_path / "grid.yaml"), "seed=1, 2", "a.b=[[x, y], [z]]"]) == {
        "finetune.steps": ["1", "2"],
        "model.args": [{"width": "4"}],
        "seed": ["1", "2"],
        "a.b": [["x", "y"], ["z"]],
    }
    (tmp_path / "grid.yaml").write_text("seed: 1")
    with pytest.raises(InputError, match="seed needs a list"):
        read_grid([str(tmp_path / "grid.yaml")])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.yaml"], "neither a file"),
        (["seed="], "needs a list"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["seed=1,2", "--seed", "3"], "both in the grid"),
        (["finetune.step=1,2"], "did you mean 'steps'"),
        (["finetune.steps=1,-2"], "finetune.steps: must"),
        (["finetune.clip_norm=2,2.0"], "at least two"),
        (["compute.physical_batch_size=1,2"], "at least two"),
        (["output=a,b", "seed=1,2"], "cannot change output"),
        (
            [f"{key}={','.join(map(str, range(1, 40)))}" for key in ("seed", "finetune.steps")],
            "at most 1,000",
        ),
    ],
)
def test_a_faulty_grid_is_explained(config, capsys, arguments, cause):
    assert main(["sweep", "--config", str(config), "--grid", *arguments]) == 2
    assert cause in capsys.readouterr().err
