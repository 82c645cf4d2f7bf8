import gzip
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from experiments.harness.results import CONFIGS
from experiments.studies import e2e, enron
from mixmin import load_config
from tests.text.tiny import TOPICS, mail, sentence

pytestmark = pytest.mark.slow


def test_the_lora_config_is_valid():
    config = load_config(CONFIGS / "enron_lora.yaml")
    assert (config.finetune.method, config.model.pretrained) == ("lora", True)


def write_public_sets(tmp_path):
    (tmp_path / "public").mkdir()
    rng = np.random.default_rng(0)
    for name, topic in zip(load_config(CONFIGS / "enron.yaml").public, list(TOPICS) * 4, strict=False):
        lines = "\n".join(json.dumps({"text": sentence(rng, topic)}) for _ in range(5))
        (tmp_path / f"public/{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def test_the_quick_study_compares_each_arm_with_its_baseline(tmp_path):
    write_public_sets(tmp_path)
    pq.write_table(
        pa.Table.from_pylist(mail(70)).rename_columns(["user_id", "text"]), tmp_path / "enron.parquet"
    )

    options = ["--quick", *(f"--{option}={tmp_path}" for option in ("text", "work", "out"))]
    enron.main([*options, "--settings", "larger", "busiest", "distilgpt2"])
    enron.main(options)
    results = json.loads((tmp_path / "enron.json").read_text())
    uniform, learned, *_ = rows = results["rows"]
    assert [row["arm"] for row in rows] == list(enron.ARMS)
    assert all(1 < row["perplexity"] < math.inf for row in rows)
    assert learned["change"]["value"] == pytest.approx(
        learned["perplexity"] / uniform["perplexity"] - 1, abs=1e-3
    )
    assert [one["name"] for one in uniform["mechanisms"]] == ["finetune"]


def test_the_quick_e2e_study_answers_at_each_budget(tmp_path):
    write_public_sets(tmp_path)
    (tmp_path / "e2e").mkdir()
    rows = [
        {
            "split": "train" if at % 5 else "test",
            "prompt": f"name[{at}], near[port]",
            "completion": row["text"],
        }
        for at, row in enumerate(mail(20))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "e2e/e2e.parquet")
    e2e.main(["--quick", *(f"--{option}={tmp_path}" for option in ("text", "work", "out"))])
    rows = json.loads((tmp_path / "e2e.json").read_text())["budgets"]
    assert list(rows) == ["3", "inf"]
    assert all(0 <= row["bleu"] < 50 for row in rows.values())
