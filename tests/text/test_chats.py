import csv
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixmin
from mixmin.cli import main
from mixmin.config.data import Data, Public
from mixmin.data.documents import read_documents
from mixmin.data.documents.chats import ChatTemplate, read_turns
from mixmin.data.documents.tokens import read_texts
from mixmin.data.documents.windows import RecordWindows
from mixmin.runs.run import open_run
from mixmin.tasks.modalities.text.models import _wrapped, vocabulary_of
from mixmin.tasks.modalities.text.tokenizer import train_vocabulary
from proxies.text import PAD
from tests.text.tiny import TOPICS, mail, write_lines, write_run

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "price of gas"},
    {"role": "assistant", "content": "ask the broker"},
    {"role": "user", "content": "and the swap index"},
    {"role": "assistant", "content": "no deal"},
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_lines(folder / "public.jsonl", mail(40))
    made = _wrapped(train_vocabulary({"set": Public(path=str(folder / "public.jsonl"))}, 300, folder), 64)
    made.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    made.chat_template = CHATML
    return made


@pytest.mark.parametrize("length", [2, 7, 200])
def test_each_token_of_an_answer_is_a_target_once_and_no_other(tokenizer, tmp_path, length):
    write_lines(tmp_path / "chats.jsonl", [{"messages": CHAT}, {"messages": CHAT[1:4]}])
    spec = Data(path=str(tmp_path / "chats.jsonl"), input="messages")
    records = read_texts(spec, vocabulary_of(tokenizer), tmp_path)
    start, stop = records.store.bounds[0]
    assert records.store.tokens[start:stop].tolist() == tokenizer.apply_chat_template(CHAT).input_ids[:-1]

    windows = RecordWindows.of(records, length)
    targets = windows.targets(np.argsort(windows.starts))[:, 1:]
    assert (targets != PAD).any(axis=1).all()
    answers = "ask the broker<|im_end|>no deal<|im_end|>ask the broker<|im_end|>"
    assert tokenizer.decode(targets[targets != PAD]) == answers
    scored = RecordWindows.one_of_each(records, 200)[np.arange(1)][0, 1:]
    assert tokenizer.decode(scored[scored != PAD]) == "no deal<|im_end|>"


def test_the_usual_ways_to_save_a_chat_are_read_alike(tmp_path):
    turns = CHAT[1:3]
    forms = [
        turns,
        [*turns, {"role": "user", "content": "unanswered"}],
        [{"from": "human", "value": "price of gas"}, {"from": "gpt", "value": "ask the broker\r\n"}],
        [
            {"Role": one["role"].title(), "content": [{"type": "text", "text": one["content"]}]}
            for one in turns
        ],
    ]
    write_lines(tmp_path / "a.jsonl", [{"dialog": form} for form in forms])
    with (tmp_path / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["dialog"], [json.dumps(turns)], [repr(turns)]])
    write_lines(tmp_path / "c.jsonl", [{"text": "price of gas", "completion": "ask the broker"}])
    write_lines(tmp_path / "d.jsonl", [{"text": turns[:1], "completion": turns[1:]}])
    chats, pairs = {"input": "dialog", "chat": True}, {"prompt": "text"}
    found = [
        document.turns
        for name, keys in {"a.jsonl": chats, "b.csv": chats, "c.jsonl": pairs, "d.jsonl": pairs}.items()
        for document in read_documents(Data(path=str(tmp_path / name), **keys), tmp_path)
    ]
    assert found == [(("user", "price of gas"), ("assistant", "ask the broker"))] * 8


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        (["hello"], "line 1, column 'messages': each message needs a role"),
        ([{"role": "bot", "content": "hello"}], "the role 'bot'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "only text"),
        ([{"role": "assistant", "content": None, "tool_calls": [{}]}], "tool_calls"),
        ([{"role": "assistant", "content": "a" * 2**21}], "split this one"),
        ('[{"role": "user", "cont', "not JSON"),
        (CHAT[:2], "has no answer"),
    ],
)
def test_a_wrong_chat_is_named(cell, complaint, tmp_path):
    write_lines(tmp_path / "chats.jsonl", [{"messages": cell}])
    with pytest.raises(mixmin.InputError, match=complaint):
        list(read_documents(Data(path=str(tmp_path / "chats.jsonl"), input="messages"), tmp_path))


def test_a_model_learns_to_answer(tmp_path):
    answers = {topic: " ".join(words.split()[:2]) for topic, words in TOPICS.items()}
    pairs = [{"user": user, "q": topic, "a": answers[topic]} for user, topic in enumerate([*TOPICS] * 12)]
    write_lines(tmp_path / "pairs.jsonl", pairs)
    path = write_run(
        tmp_path,
        private={"name": "pairs", "path": "pairs.jsonl", "prompt": "q", "input": "a", "unit": "user"},
        privacy={"epsilon": "inf", "delta": 1e-5, "ledger": "ledger.sqlite", "insecure_seed": 0},
        model={
            "name": "gpt2",
            "vocab_size": 400,
            "max_length": 32,
            "args": {"n_embd": 32, "n_layer": 1, "n_head": 2},
        },
        finetune={"steps": 80, "sample_rate": 1, "learning_rate": 0.01, "averaging": 0},
    )
    model = mixmin.run(path) / "model"
    (tmp_path / "prompts.txt").write_text("\n".join(TOPICS))
    generate = ["generate", "--model", str(model), "--out", str(tmp_path / "out.jsonl"), "--temperature", "0"]
    assert main(generate) == 2
    assert main([*generate, "--prompts", str(tmp_path / "prompts.txt")]) == 0
    written = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert {row["prompt"]: row["text"] for row in written} == answers

    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "cooking"}], add_generation_prompt=True
    )
    answer = [*tokenizer(answers["cooking"]).input_ids, tokenizer.eos_token_id]
    labels = torch.tensor([[-100] * len(asked.input_ids) + answer])
    loss = network(input_ids=torch.tensor([asked.input_ids + answer]), labels=labels).loss.item()
    with open_run(path) as run:
        nats, count = run.task.apply(run.task.load(model), run.private_data.records)[0]
    assert (nats / count, count) == (pytest.approx(loss, rel=1e-3, abs=1e-5), len(answer))


def test_an_answer_of_weight_zero_is_read_and_not_learned():
    said = [
        ("user", "a", 1),
        ("assistant", "wrong", 0),
        ("user", "b", 1),
        ("assistant", [{"type": "output_text", "text": "right"}], 1),
    ]
    turns = read_turns(
        [{"role": role, "content": content, "weight": weight} for role, content, weight in said]
    )
    text, answers = ChatTemplate(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}", {}
    ).render(turns)
    assert ("wrong" in text, [text[start:stop] for start, stop in answers]) == (True, ["right."])


def test_a_template_may_look_at_what_is_said():
    source = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and '</think>' not in m.content %}"
    )
    template = ChatTemplate(source + "<think></think>{% endif %}{{ m.content }}<end>{% endfor %}", {})
    chat = [
        {"role": "user", "content": "Four."},
        {"role": "assistant", "content": "<think>Add.</think>Four."},
    ]
    text, ((start, stop),) = template.render(read_turns(chat))
    assert (
        text[start:stop]
        == text.removeprefix("<user>Four.<end><assistant>")
        == "<think>Add.</think>Four.<end>"
    )
