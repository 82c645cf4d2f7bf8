import csv
import io
import json

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, pipeline

import mixmin
from mixmin.cli import main
from mixmin.evaluate import evaluate
from mixmin.runs.run import open_run
from tests.text.encoders import SHAPES, notes, write_encoder
from tests.text.tiny import TOPICS, write_lines

pytestmark = pytest.mark.slow

WORDS = {"cooking": "onion", "sailing": "mast", "trading": "bid"}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return {name: str(write_encoder(tmp_path_factory.mktemp(name), name)) for name in SHAPES}


@pytest.fixture
def configure(encoders, tmp_path):
    write_lines(tmp_path / "private.jsonl", notes(300, 0))
    write_lines(tmp_path / "public.jsonl", notes(150, 1))
    write_lines(tmp_path / "new.jsonl", notes(5, 2))
    settings = {
        "task": "multiclass",
        "modality": "text",
        "output": "run",
        "private": {"name": "notes", "path": "private.jsonl", "input": "note", "classes": list(TOPICS)},
        "public": {"other": {"path": "public.jsonl", "input": "note"}},
        "privacy": {"epsilon": 8, "delta": 1e-5, "ledger": "ledger.sqlite", "insecure_seed": 0},
        "model": {"name": encoders["distilbert"], "max_length": 24},
        "pretrain": {"method": "head", "steps": 60},
        "finetune": {"steps": 3, "sample_rate": 0.5},
        "compute": {"physical_batch_size": 256},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    return lambda changes=(): mixmin.load_config(tmp_path / "run.yaml", dict(changes))


def evaluation(config):
    evaluate(config)
    return json.loads((config.output / "private/evaluation.json").read_text())


def agrees_with_the_pipeline(release, capsys, scale=lambda score: score):
    folder = release.parents[1]
    capsys.readouterr()
    arguments = ["--config", folder / "run.yaml", "--model", release, folder / "new.jsonl"]
    assert main(["predict", *map(str, arguments)]) == 0
    ours = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    classify = pipeline("text-classification", str(release / "model"), truncation=True, top_k=None)
    for row, found in zip(ours, classify([note["note"] for note in notes(5, 2)]), strict=True):
        for one in found:
            assert float(row[one["label"]]) == pytest.approx(scale(one["score"]), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "method", "sources", "num_sources"),
    [
        ("distilbert", "head", {"public.other.split_by": "ward"}, 2),
        ("bert", "lora", {"mixture.clusters": 2, "model.readout": "mean"}, 2),
        ("roberta", "full", {"public.other.split_by": "labels"}, 3),
    ],
)
def test_notes_are_classified(configure, encoders, architecture, method, sources, num_sources, capsys):
    config = configure({"model.name": encoders[architecture], "finetune.method": method, **sources})
    release = mixmin.run(config)
    weights = json.loads((release / "weights.json").read_text())["weights"]
    assert {len(row) for row in weights.values()} == {num_sources}
    assert evaluation(config)["macro_auroc"] > 0.9
    agrees_with_the_pipeline(release, capsys)


def test_a_number_is_predicted(configure, capsys):
    labels = {"private.labels": "days", "public.other.labels": "days", "private.label_range": [-9, 15]}
    config = configure({"task": "regression", "private.classes": [], **labels})
    release = mixmin.run(config)
    assert evaluation(config)["r2"] > 0.5
    label = json.loads((release / "model/mixmin.json").read_text())["label"]
    agrees_with_the_pipeline(release, capsys, lambda score: label["centre"] + label["scale"] * score)


def test_no_public_set_is_needed(configure, capsys):
    binary = {"task": "binary", "private.classes": ["sailing"], "finetune.steps": 20}
    words = {"model.label_words": {"sailing": "mast", "other": "bid"}}
    config = configure({**binary, **words, "public": None, "pretrain": None})
    release = mixmin.run(config)
    assert evaluation(config)["macro_auroc"] > 0.85
    agrees_with_the_pipeline(release, capsys)


@pytest.mark.parametrize("architecture", SHAPES)
@torch.no_grad()
def test_the_head_reads_the_mean_over_tokens(configure, encoders, architecture):
    with open_run(configure({"model.name": encoders[architecture], "model.readout": "mean"})) as run:
        ours = run.task.initial_model().features(
            torch.from_numpy(run.private_data.records.store[np.arange(20)])
        )
    tokenizer, body = (auto.from_pretrained(encoders[architecture]) for auto in (AutoTokenizer, AutoModel))
    for note, features in zip(notes(300, 0), ours, strict=False):
        given = tokenizer(note["note"], truncation=True, max_length=24, return_tensors="pt")
        assert np.corrcoef(body(**given)[0][0].mean(dim=0), features)[0, 1] > 0.995


def test_cached_features_of_one_readout_do_not_serve_the_other(configure, tmp_path, monkeypatch):
    """ModernBERT has the same layers and weights under both."""
    monkeypatch.setitem(SHAPES, "modernbert", {"intermediate_size": 32, "bos_token_id": 2, "eos_token_id": 3})
    name = str(write_encoder(tmp_path / "modernbert", "modernbert"))
    for readout in "last", "mean":
        with open_run(configure({"model.name": name, "model.readout": readout})) as run, torch.no_grad():
            model, records = run.task.initial_model(), run.private_data.records
            expected = model.features(torch.from_numpy(records.store[records.rows]))
            np.testing.assert_allclose(run.task.embed(model, records), expected, atol=1e-4)


def test_the_shared_cache_holds_nothing_of_a_body_that_was_trained_on_private_records(configure, tmp_path):
    refit = {"finetune.method": "full", "finetune.refit_share": 0.2, "finetune.refit_steps": 2}
    settings, held = {**refit, "privacy.epsilon": "inf", "mixture.method": "uniform"}, []
    for count in 40, 41:
        write_lines(tmp_path / "private.jsonl", notes(count, 0))
        cache = tmp_path / f"cache{count}"
        mixmin.run(configure({**settings, "compute.cache": cache, "output": tmp_path / f"run{count}"}))
        held.append({file.relative_to(cache): file.read_bytes() for file in cache.rglob("*.bin")})
    assert held[0]
    assert held[0] == held[1]


@torch.no_grad()
def test_a_model_that_reads_the_mean_is_taken_up_as_it_is(configure, tmp_path):
    released = mixmin.run(configure({"model.readout": "mean"})) / "model"
    again = {"model.readout": "mean", "model.name": str(released), "output": tmp_path / "again"}
    with open_run(configure(again)) as run:
        start, tokens = (
            run.task.initial_model(),
            torch.from_numpy(run.private_data.records.store[np.arange(20)]),
        )
        assert torch.equal(start(tokens), run.task.load(released)(tokens))


@pytest.mark.parametrize(
    "changes",
    [
        {"model.readout": "stages"},
        {"model.readout": "mean", "model.label_words": WORDS},
        {"model.readout": "mean", "modality": "image", "model.max_length": 128},
    ],
)
def test_a_readout_that_does_not_fit_is_refused(configure, changes):
    with pytest.raises(mixmin.InputError, match=r"model\.readout"):
        configure(changes)


@pytest.mark.parametrize("architecture", SHAPES)
@torch.no_grad()
def test_label_words_start_as_the_masked_model_would_answer(configure, encoders, architecture):
    config = configure(
        {"model.name": encoders[architecture], "model.label_words": WORDS, "model.max_length": 40}
    )
    with open_run(config) as run:
        model, records = run.task.initial_model(), run.private_data.records
        ours = model(torch.from_numpy(records.store[np.arange(60)]))
    tokenizer = AutoTokenizer.from_pretrained(encoders[architecture])
    given = tokenizer(
        [f"It was [MASK]. {note['note']}" for note in notes(300, 0)[:60]], padding=True, return_tensors="pt"
    )
    logits = AutoModelForMaskedLM.from_pretrained(encoders[architecture])(**given).logits
    theirs = logits[:, 3, tokenizer.convert_tokens_to_ids(list(WORDS.values()))]
    assert np.corrcoef(ours[:, 0] - ours[:, 1], theirs[:, 0] - theirs[:, 1])[0, 1] > 0.7


def test_a_records_features_do_not_depend_on_the_others(configure):
    with open_run(configure()) as run, torch.no_grad():
        model, tokens = (
            run.task.initial_model(),
            torch.from_numpy(run.private_data.records.store[np.arange(20)]),
        )
        alone = torch.cat([model.features(row[None]) for row in tokens])
        torch.testing.assert_close(model.features(tokens), alone)


def test_long_notes_are_cut_with_a_warning_and_classes_may_be_folders(configure, tmp_path, capsys):
    for at, note in enumerate(notes(9, 0)):
        (file := tmp_path / "tree" / note["label"] / f"owner{at % 2}" / f"{at}.txt").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_text(note["note"] * 30 if at < 2 else "gas")
    changes = ["--private.path", str(tmp_path / "tree"), "--private.unit", "owner", "--private.input", "null"]
    assert main(["check", "--config", str(tmp_path / "run.yaml"), *changes]) == 0
    assert "2 of 9 texts are longer than model.max_length" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model.name": "bert-base-uncased"}, "full Hub id"),
        ({"model.max_length": 600}, "takes 512 tokens"),
        ({"model.max_length": 2}, "2 tokens are added"),
        ({"model.label_words": WORDS | {"trading": "bid price"}}, "label_words.trading: .* one token"),
        ({"model.label_words": WORDS | {"trading": "mast"}}, "a word of its own"),
        ({"model.label_words": {"cooking": "onion"}}, "a word for each"),
        ({"model.label_words": WORDS, "model.template": "It was"}, "must hold"),
        ({"private.prompt": "ward"}, "needs task: causal_lm"),
    ],
)
def test_a_wrong_setting_is_named(configure, changes, complaint):
    with pytest.raises(mixmin.InputError, match=complaint):
        mixmin.run(configure(changes))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("lora", 0.05)),
        ({"finetune.method": "full"}, ("full", 0.05)),
        ({"finetune.method": "full", "finetune.steps": 9}, ("full", 0.25)),
        ({"privacy.epsilon": 0.5}, (None, 1)),
        ({"private.num_units": None}, (None, 1)),
        ({"finetune.learning_rate": 0.1}, (None, 1)),
        ({"finetune.method": "head"}, ("head", 1)),
    ],
)
def test_a_small_encoder_gets_adapters_where_the_units_and_the_budget_allow(
    encoders, tmp_path, changes, expected
):
    settings = {
        "task": "multiclass",
        "modality": "text",
        "output": tmp_path / "run",
        "private": {"name": "notes", "path": "unread.jsonl", "classes": list(TOPICS), "num_units": 50_000},
        "privacy": {"epsilon": 4, "delta": 1e-6},
        "model": {"name": encoders["distilbert"]},
    }
    with open_run(mixmin.load_config(settings, changes)) as run:
        assert (run.config.finetune.method, run.config.finetune.sample_rate) == expected
