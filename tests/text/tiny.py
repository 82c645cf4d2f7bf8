"""A text run small enough for a test: three made-up topics, and users who mostly write about one of them."""

import json

import numpy as np
import yaml

TOPICS = {
    "cooking": "onion butter simmer garlic flour whisk oven salt pepper stir roast dough",
    "sailing": "anchor harbour rudder mast tide keel deck wind rope buoy port sail",
    "trading": "price market contract bid hedge broker margin volume deal swap index gas",
}
PRIVATE_TOPIC = "trading"
SECRET = "zqxjkvwpzq"
TINY_GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2}


def sentence(rng, topic):
    return " ".join(rng.choice(TOPICS[topic].split(), rng.integers(5, 25))) + "."


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def mail(num_users=300, seed=1, prefix="user-"):
    """Rows with `user` and `text`. Half of the users have two."""
    rng = np.random.default_rng(seed)
    topics = rng.choice([PRIVATE_TOPIC, "sailing"], num_users * 3 // 2, p=[0.9, 0.1])
    return [
        {"user": f"{prefix}{row % num_users}", "text": sentence(rng, topic)}
        for row, topic in enumerate(topics)
    ]


def write_run(folder, more_mail=(), **sections):
    """Write the data and run.yaml, whose top-level keys `sections` replace, and return the config's path."""
    rng = np.random.default_rng(0)
    for topic in TOPICS:
        write_lines(folder / f"{topic}.jsonl", [{"text": sentence(rng, topic)} for _ in range(150)])
    write_lines(folder / "mail.jsonl", [*mail(), *more_mail])
    settings = {
        "task": "causal_lm",
        "output": "run",
        "private": {"name": "tiny-mail", "path": "mail.jsonl", "unit": "user", "num_units": 300},
        "public": {topic: {"path": f"{topic}.jsonl"} for topic in TOPICS},
        "privacy": {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite"},
        "model": {"name": "gpt2", "vocab_size": 400, "max_length": 16, "args": TINY_GPT2},
        "pretrain": {"steps": 10, "batch_size": 16},
        "finetune": {"steps": 3, "sample_rate": 0.5, "learning_rate": 0.003},
        "compute": {"physical_batch_size": 128},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings | sections))
    return folder / "run.yaml"
