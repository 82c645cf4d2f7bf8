import json

import numpy as np
import pytest

from mixmin.cli import main
from mixmin.runs.run import open_run
from tests import tiny as images
from tests.text import tiny

QUICK = {
    "split": {"validation": 0.2},
    "mixture": {"method": "uniform"},
    "pretrain": {"steps": 1, "batch_size": 4},
    "finetune": {"steps": 1, "sample_rate": 1, "learning_rate": 0.003},
}


def test_text_is_compared_by_the_character_on_public_and_on_private_data(tmp_path):
    """Barely trained, a model loses log(vocabulary) for a token, and the larger one has far fewer tokens."""
    config = tiny.write_run(tmp_path, **QUICK)
    sweep = ["sweep", "--config", str(config), "--grid", "model.vocab_size=257,400"]
    assert main([*sweep, "--private.num_units", "30"]) == 0
    rehearsed = json.loads((tmp_path / "run" / "rehearsal" / "sweep.json").read_text())
    assert rehearsed["winner"] == 1
    assert rehearsed["candidates"][0]["loss"] == pytest.approx(np.log(257), rel=0.1)
    assert main([*sweep, "--on-private", "--yes", "--split.validation", "0.6", "--privacy.epsilon", "4"]) == 0
    assert json.loads((tmp_path / "run" / "release" / "selection.json").read_text())["winner"] == 1
    assert (
        json.loads((tmp_path / "run" / "release" / "model" / "config.json").read_text())["vocab_size"] > 257
    )


def test_a_unit_that_is_held_out_leaves_the_sources_with_all_its_text(tmp_path):
    config = tiny.write_run(tmp_path, **QUICK)
    rows = [{"author": f"a{row % 20}", "text": f"note {row}"} for row in range(60)]
    tiny.write_lines(tmp_path / "notes.jsonl", rows)
    notes = {"path": str(tmp_path / "notes.jsonl"), "unit": "author"}
    with open_run(images.configure(config, public__notes=notes)) as run:
        held = run.task.public.hold_out(lambda records: np.isin(records.ids, ["a3", "a7"]))
        store, vocabulary = run.task.public.sets["notes"], run.task.public.vocabulary
        taken = set(held.store.documents(held.rows, vocabulary))
        left = set(store.documents(range(len(store.bounds)), vocabulary))
    assert taken == {row["text"] for row in rows if row["author"] in ("a3", "a7")}
    assert left == {row["text"] for row in rows} - taken
