import json
import re
from importlib.resources import files

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixmin
from mixmin.cli import main
from mixmin.errors import InputError
from mixmin.learn_weights import learn_weights
from mixmin.runs.run import open_run
from tests.runs.test_ranks import run_arguments, torchrun
from tests.text.tiny import mail
from tests.tiny import configure

pytestmark = pytest.mark.slow

TINY_LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
FACTORY = """
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

def new(width, **sizes):
    return GPT2LMHeadModel(GPT2Config(n_embd=width, n_layer=1, n_head=1, n_positions=16, **sizes))

def released():
    return AutoModelForCausalLM.from_pretrained(FOLDER), AutoTokenizer.from_pretrained(FOLDER)

def unknown(**sizes):
    return type("Own", (GPT2LMHeadModel,), {})(new(8, **sizes).config)
"""


def changed(release):
    before, after = (load_file(release / name / "model.safetensors") for name in ("backbone", "model"))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}, set(before)


def test_transformers_alone_gives_the_same_loss_and_features(finished):
    folder = finished.parent / "run/release/model"
    network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with open_run(finished) as run:
        model, records = run.task.load(folder), run.private_data.records.select(np.arange(12))
        outputs, features = run.task.apply(model, records), run.task.embed(model, records)
    for row, output, feature in zip(mail(), outputs, features, strict=False):
        tokens = [tokenizer.bos_token_id, *tokenizer(row["text"]).input_ids, tokenizer.eos_token_id]
        nats, states = 0.0, []
        for start in range(0, len(tokens) - 1, 15):
            window = torch.tensor([tokens[start : start + 16]])
            with torch.no_grad():
                result = network(window, labels=window, output_hidden_states=True)
            nats += float(result.loss) * (window.shape[1] - 1)
            states.append(result.hidden_states[-1][0, :-1])
        assert output.tolist() == pytest.approx([nats, len(tokens) - 1], rel=1e-4)
        np.testing.assert_allclose(feature, torch.cat(states).mean(dim=0), atol=1e-4)


def test_the_release_is_whole_and_holds_no_path(finished):
    release = finished.parent / "run/release"
    trained, everything = changed(release)
    assert trained == everything
    assert json.loads((release / "model/mixmin.json").read_text())["task"] == "causal_lm"
    assert "AutoModelForCausalLM" in (release / "README.md").read_text()
    for file in release.rglob("*.*"):
        assert finished.parent.name.encode() + b"/" not in file.read_bytes()


def test_predict_continues_prompts_of_any_length(finished, capsys):
    assert main(["predict", "--model", str(finished.parent / "run"), "price market", "gas " * 99, ""]) == 0
    header, short, long, empty = capsys.readouterr().out.splitlines()
    assert header == "prompt,continuation"
    assert short.startswith("price market,")
    assert long.startswith("gas gas")
    assert empty.startswith(",")


@pytest.mark.parametrize(("method", "pattern"), [("lora", r".*_proj\.weight"), ("head", r"lm_head\.weight")])
def test_a_llama_trains_only_what_the_method_names(fresh, method, pattern):
    config = configure(fresh, model__name="llama", model__args=TINY_LLAMA, finetune__method=method)
    release = mixmin.run(config)
    trained, everything = changed(release)
    assert trained == {name for name in everything if re.fullmatch(pattern, name)}
    with open_run(config) as run:
        expected = run.task.public.vocabulary.tokenizer.encode("price of\n tea").ids
    assert AutoTokenizer.from_pretrained(release / "model")("price of\n tea").input_ids == expected


@pytest.mark.parametrize("start", ["folder", "factory"])
def test_a_run_starts_from_a_pretrained_model_and_its_tokenizer(finished, fresh, start):
    folder = finished.parent / "run/release/backbone"
    (fresh.parent / "own.py").write_text(f"FOLDER = {str(folder)!r}{FACTORY}")
    name = str(folder) if start == "folder" else f"{fresh.parent / 'own.py'}:released"
    model = {"name": name, "max_length": 8}
    settings = {"steps": 2, "method": "lora", "head_clip_share": 0.3, "refit_share": 0.2, "refit_steps": 1}
    release = mixmin.run(configure(fresh, model=model, pretrain__steps=0, finetune=settings))
    torch.testing.assert_close(
        *(load_file(one / "model.safetensors") for one in (folder, release / "backbone"))
    )
    assert "transformer.wte.weight" in changed(release)[0]
    for file in release.rglob("*.*"):
        assert str(finished.parent.parent).encode() not in file.read_bytes()


def test_a_factory_builds_a_model_for_the_new_tokenizer(fresh):
    (fresh.parent / "own.py").write_text(FACTORY)
    config = configure(fresh, model__name=f"{fresh.parent / 'own.py'}:new", model__args={"width": 12})
    with open_run(config) as run:
        assert run.task.initial_model().network.lm_head.weight.shape == (run.task.public.vocabulary.size, 12)
    config = configure(fresh, model__name=f"{fresh.parent / 'own.py'}:unknown", model__args={})
    with open_run(config) as run, pytest.raises(InputError, match="from_pretrained could not load"):
        run.task.initial_model()


def test_weights_come_from_a_file_of_scores_without_a_model(fresh):
    rows = [f"user-{user},-900,{-800 if user % 10 else -1000}" for user in range(300)]
    (fresh.parent / "scores.csv").write_text("\n".join(["user,books,forum", *rows]))
    config = configure(fresh, model__name="no-such-model", privacy__insecure_seed=0, split__weights=0.7)
    weights = learn_weights(config, scores=fresh.parent / "scores.csv")
    assert weights["all"]["forum"] == pytest.approx(0.9, abs=0.08)


def test_private_text_stays_out_of_the_shared_cache_also_with_own_scores(fresh):
    rows = [f"user-{user},-900,-800" for user in range(300)]
    (fresh.parent / "scores.csv").write_text("\n".join(["user,books,forum", *rows]))
    shared = fresh.parent / "shared"
    config = configure(fresh, public__sailing__path=fresh.parent / "*.jsonl", compute__cache=shared)
    with pytest.raises(mixmin.PrivacyRefusal, match="which is private data"):
        learn_weights(config, scores=fresh.parent / "scores.csv")
    assert not shared.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__name": "gtp2"}, "no causal architecture 'gtp2'"),
        ({"model__args": {"n_layers": 1}}, "gpt2 has no setting 'n_layers'"),
        ({"model__args__n_positions": 8}, "the model has 8 positions"),
        ({"model__pretrained": True}, "needs its own tokenizer"),
        ({"model__image_size": 8}, "does not apply to a causal_lm task"),
        ({"private__classes": ["spam"]}, "does not apply to a causal_lm task"),
        ({"mixture__clusters": 9000}, "ask for fewer clusters"),
        ({"mixture__chunk_size": 8}, "needs mixture.clusters"),
        ({"proxies__kind": "probe"}, "ngram, transformer or module:factory"),
        ({"proxies__args": {"order": 0}}, "order must be at least 1"),
        ({"finetune__method": "head", "finetune__head_clip_share": 0.5}, "need method full or lora"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing(fresh, changes, message):
    with pytest.raises(InputError, match=message):
        mixmin.run(configure(fresh, **changes))
    assert not (fresh.parent / "run/release/privacy.json").exists()


def test_check_passes_with_the_default_method_and_a_head_of_its_own(fresh, capsys):
    assert main(["check", "--config", str(fresh), "--finetune.head_clip_share", "0.5"]) == 0
    printed = capsys.readouterr().out
    assert "public sources: token" in printed
    assert "Every trained parameter has a fast clipping rule" in printed


def test_the_template_is_a_valid_config():
    assert mixmin.load_config(str(files("mixmin.config") / "text.yaml")).task == "causal_lm"


def test_two_processes_give_the_result_of_one(fresh):
    settings = {
        "mixture.clusters": 3,
        "proxies": "{kind: transformer, steps: 5, args: {n_embd: 8, n_layer: 1}}",
    }
    torchrun("-m", "mixmin", *run_arguments(fresh, "two", settings))
    assert main(run_arguments(fresh, "one", settings)) == 0
    models = [
        load_file(fresh.parent / name / "not-private/model/model.safetensors") for name in ("one", "two")
    ]
    torch.testing.assert_close(*models, atol=1e-4, rtol=1e-3)
