import json
import shutil
from itertools import count

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import mixmin
from mixmin.cli import main
from mixmin.data.documents import Document
from mixmin.tasks.modalities.text.models import load_model
from mixmin.tasks.objectives.next_token.generate import Sampling, continuations
from tests.text.tiny import mail, write_lines, write_run

pytestmark = pytest.mark.slow


@pytest.fixture
def generate(tmp_path):
    names = count()

    def texts(model, *options):
        out = tmp_path / f"{next(names)}.jsonl"
        assert main(["generate", "--model", str(model), "--out", str(out), *map(str, options)]) == 0
        return [json.loads(line) for line in out.read_text(encoding="utf-8").split("\n")[:-1]]

    return texts


def test_a_model_alone_gives_seeded_texts_beside_its_statement(finished, generate, tmp_path):
    model = shutil.copytree(finished.parent / "run/release/model", tmp_path / "elsewhere")
    options = "--num", 40, "--max-tokens", 30
    first = generate(model, *options)
    assert len(first) == 40
    assert len({row["text"] for row in first}) > 30
    assert generate(model, *options) == first != generate(model, *options, "--seed", 2**32)
    stated = json.loads((tmp_path / "0.jsonl.privacy.json").read_text())
    assert stated == json.loads((model / "privacy.json").read_text())


def test_prompts_keep_their_order(finished, generate, tmp_path):
    prompts = ["price of the market", "gas " * 40, "bid"]
    write_lines(tmp_path / "prompts.jsonl", [{"Prompt": prompt} for prompt in prompts])
    options = "--prompts", tmp_path / "prompts.jsonl", "--temperature", 0, "--max-tokens", 4
    together = generate(finished.parent / "run", *options, "--num", 2)
    assert [row["prompt"] for row in together] == [prompt.strip() for prompt in prompts for _ in range(2)]
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": prompts[0]}])
    assert generate(finished.parent / "run", *options) == together[:1]


@torch.no_grad()
def test_tokens_are_drawn_from_the_whole_softmax_at_the_temperature(finished):
    model = load_model(finished.parent / "run/release/model")
    model.network.generation_config.top_k = 2
    logits = model.network(input_ids=torch.tensor([[model.tokenizer.bos_token_id]])).logits[0, 0]
    chances, order = (logits / 2).double().softmax(dim=0).sort(descending=True)
    drawn = list(continuations(model, [Document("")] * 3000, Sampling(2, max_tokens=1, batch_size=3000)))
    likeliest = [drawn.count(model.tokenizer.decode(token, skip_special_tokens=True)) for token in order[:5]]
    expected = np.append(chances[:5], chances[5:].sum()) * len(drawn)
    assert chisquare([*likeliest, len(drawn) - sum(likeliest)], expected).pvalue > 1e-3


@torch.no_grad()
def test_a_search_keeps_the_likeliest_beams(finished, generate):
    model = load_model(folder := finished.parent / "run/release/model")
    start = model.tokenizer.bos_token_id
    first, tokens = model.network(input_ids=torch.tensor([[start]])).logits[0, 0].log_softmax(0).topk(8)
    windows = torch.stack([torch.full_like(tokens, start), tokens], dim=1)
    both = first[:, None] + model.network(input_ids=windows).logits[:, 1].log_softmax(1)
    beam, second = divmod(int(both.argmax()), both.shape[1])
    [found] = generate(folder, "--num", 1, "--temperature", 0, "--num-beams", 8, "--max-tokens", 2)
    assert found["text"] == model.tokenizer.decode([tokens[beam], second], skip_special_tokens=True)


def test_what_would_leak_or_destroy_is_refused(finished, tmp_path, capsys):
    command, out = ["generate", "--config", str(finished), "--out"], tmp_path / "out.jsonl"
    assert main([*command, str(out), "--prompts", str(finished.parent / "mail.jsonl")]) == 3
    assert main([*command, str(finished.parent / "run/release/model/out.jsonl")]) == 2
    assert main([*command, str(out), "--model", str(finished.parent / "run/release/backbone")]) == 2
    out.write_text("mine")
    assert main([*command, str(out)]) == 2
    assert out.read_text() == "mine"
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(("epsilon", "comes_out"), [(1, False), ("inf", True)])
def test_one_users_secret_is_drawn_out_only_without_privacy(epsilon, comes_out, generate, tmp_path):
    """The secret is of words that the model knows well, so that nothing but the noise keeps it in."""
    opening, secret = "whisk keel", " garlic buoy oven mast"
    rows = mail(40) + [{"user": "careless", "text": opening + secret}] * 50
    write_lines(tmp_path / "few.jsonl", rows)
    path = write_run(
        tmp_path,
        private={"name": "few", "path": "few.jsonl", "unit": "user", "num_units": 40},
        privacy={"epsilon": epsilon, "delta": 1e-5, "ledger": "ledger.sqlite"},
        split={"test": 0},
        mixture={"method": "uniform"},
        model={
            "name": "gpt2",
            "vocab_size": 400,
            "max_length": 16,
            "args": {"n_embd": 32, "n_layer": 1, "n_head": 2},
        },
        pretrain={"steps": 40, "batch_size": 16},
        finetune={"steps": 80, "sample_rate": 1, "max_records_per_unit": 1},
    )
    (tmp_path / "prompts.txt").write_text(opening)
    options = "--prompts", tmp_path / "prompts.txt", "--num", 200, "--max-tokens", 8
    hits = sum(row["text"].startswith(secret) for row in generate(mixmin.run(path), *options))
    assert hits > 50 if comes_out else hits == 0
