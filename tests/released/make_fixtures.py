"""Record what a release stores: VERSION.tar.gz and VERSION.json, beside this file.

Run it once for each release, with that release's code:

    git worktree add ../released COMMIT
    PYTHONPATH=../released python tests/released/make_fixtures.py

All data is made up here. The ledger's keys protect nothing.
"""

import io
import json
import os
import pickle
import shutil
import tarfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import mixmin.cli
from mixmin.privacy.ledger import Ledger

SWEEP = ["--grid", "finetune.learning_rate=0.1,0.01", "--on-private", "--yes"]
WORDS = {"food": "onion butter garlic flour oven salt", "sea": "anchor rudder mast tide keel deck"}


def write_data():
    rng = np.random.default_rng(0)

    def picture(label):
        pixels, file = rng.integers(0, 90, (8, 8), dtype=np.uint8), io.BytesIO()
        pixels[:: 1 + "abc".index(label)] += 150
        Image.fromarray(pixels).save(file, "PNG")
        return file.getvalue()

    for name, count in (("public", 60), ("private", 120)):
        labels = rng.choice(list("abc"), count).tolist()
        patients = [f"{name}-{row // 2}" for row in range(count)]
        table = {"image": list(map(picture, labels)), "labels": labels, "patient": patients}
        pq.write_table(pa.table(table), f"{name}.parquet")
        rows = [
            {"user": user, "topic": topic, "text": " ".join(rng.choice(WORDS[topic].split(), 9))}
            for user, topic in zip(patients, rng.choice(list(WORDS), count), strict=True)
        ]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        stays = {"patient": patients, "site": rng.choice(["north", "south"], count)}
        stays |= {"pulse": rng.normal(80, 15, count).round(1), "septic": rng.integers(2, size=count)}
        stays |= {
            "course": rng.choice(["died", "left", ""], count),
            "weight": rng.normal(70, 9, count).round(),
        }
        pd.DataFrame(stays).drop(columns=["weight"] * (name == "public")).to_csv(f"{name}.csv", index=False)
    letters = [
        {
            "file": f"owner{row // 4}/{('inbox', 'sent')[row % 2]}/{row}.",
            "message": f"From: a{row}@example.org\n\n" + " ".join(rng.choice(WORDS["sea"].split(), 9)),
        }
        for row in range(120)
    ]
    Path("letters.jsonl").write_text("".join(json.dumps(row) + "\n" for row in letters))


def write_checkpoints():
    """Pretrained models, for the defaults that depend on the model."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    shape = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=3, **sizes)
    transformers.ViTForImageClassification(shape).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")

    words = ["[PAD]", "[UNK]", "[CLS]", *" ".join(WORDS.values()).split()]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained("bert")
    shape = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=160, num_hidden_layers=1, **sizes
    )
    transformers.BertForMaskedLM(shape).save_pretrained("bert")


def write_config(name, data_set, **sections):
    private = {"name": data_set, "path": "private.parquet", "classes": ["a", "b"], "unit": "patient"}
    settings = {
        "task": "multilabel",
        "output": name,
        "private": private | {"num_units": 60},
        "public": {"shapes": {"path": "public.parquet", "split_by": "labels"}},
        "privacy": {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite"},
        "model": {"name": "resnet9", "image_size": 8, "args": {"in_chans": 1, "width": 2}},
        "proxies": {"kind": "probe"},
        "pretrain": {"steps": 2, "batch_size": 8},
        "finetune": {"steps": 3, "sample_rate": 0.5},
        "evaluation": {"resamples": 100},
    }
    Path(f"{name}.yaml").write_text(json.dumps(settings | sections, indent=1))


def command(name, run, *more):
    with redirect_stdout(io.StringIO()) as printed:
        assert mixmin.cli.main([name, "--config", f"{run}.yaml", *more]) == 0
    return printed.getvalue()


def make_runs():
    write_config("image", "scans")
    command("run", "image")
    command("evaluate", "image", "--release")

    write_config("warm", "scans", model={"name": "./image/release/model"})
    command("run", "warm")

    write_config(
        "text",
        "mail",
        task="causal_lm",
        private={"name": "mail", "path": "private.jsonl", "unit": "user"},
        public={"web": {"path": "public.jsonl", "split_by": "topic"}},
        model={
            "name": "gpt2",
            "vocab_size": 280,
            "max_length": 8,
            "args": {"n_embd": 4, "n_layer": 1, "n_head": 1},
        },
        proxies={},
    )
    command("run", "text")

    for composition in ("parallel", "sequential"):
        privacy = {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite", "composition": composition}
        write_config(composition, composition, privacy=privacy | {"lifetime_epsilon": 1})
        command("learn_weights", composition)

    write_config("killed", "killed", mixture={"method": "uniform"})
    with mock.patch.object(Ledger, "finish", side_effect=SystemExit), suppress(SystemExit):
        command("run", "killed")

    write_config("sweep", "sweep", split={"validation": 0.25})
    command("sweep", "sweep", *SWEEP)


def make_runs_with_keys_left_out():
    """Each is there twice: finished, and as NAME-begun with its weights alone."""
    stays = {"path": "private.csv", "unit": "patient", "columns": ["pulse", "weight"]}
    stays |= {"labels": "septic", "classes": ["septic"]}
    table = {"task": "binary", "modality": "table", "private": stays}
    table["public"] = {"others": {"path": "public.csv", "split_by": "site"}}
    language = {"task": "causal_lm", "public": {"web": {"path": "public.jsonl"}}}
    language["model"] = {"name": "gpt2", "vocab_size": 270, "args": {"n_embd": 4, "n_layer": 1, "n_head": 1}}
    runs = {
        "table": table,
        "auto": table | {"privacy": {"composition": "sequential"}, "split": {"weights": "auto"}},
        "accuracy": table | {"privacy": {"composition": "sequential", "attack_accuracy": 0.55}},
        "blanks": table | {"private": stays | {"labels": "course", "classes": ["died"]}},
        "pictures": {
            "task": "multilabel",
            "private": {"path": "private.parquet", "classes": ["a", "b"], "unit": "patient"},
            "public": {"shapes": {"path": "public.parquet", "split_by": "labels"}},
            "model": {"name": "./vit"},
        },
        "notes": {
            "task": "multiclass",
            "modality": "text",
            "private": {"path": "private.jsonl", "labels": "topic", "classes": list(WORDS), "unit": "user"},
            "public": {"web": {"path": "public.jsonl", "labels": "topic"}},
            "model": {"name": "./bert"},
        },
        "language": language | {"private": {"path": "private.jsonl", "unit": "user"}},
        "mailboxes": language | {"private": {"path": "letters.jsonl", "preset": "mail", "unit": "mailbox"}},
    }
    for kind, settings in runs.items():
        for name, stage in ((kind, "run"), (f"{kind}-begun", "learn_weights")):
            privacy = {"delta": 1e-5, "ledger": "ledger.sqlite"} | settings.get("privacy", {})
            privacy |= {} if "attack_accuracy" in privacy else {"epsilon": 1, "lifetime_epsilon": 1}
            own = {"output": name, "private": settings["private"] | {"name": name}, "privacy": privacy}
            Path(f"{name}.yaml").write_text(json.dumps(settings | own, indent=1))
            command(stage, name)


def make_loops_and_an_estimator():
    budget = {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite"}
    data = {"x": torch.randn(60, 4), "y": torch.randn(60)}

    def loss(model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]) ** 2

    for name, taken in (("loop", 4), ("loop-begun", 2)):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steps = mixmin.DPSGD(model, loss, data, name=name, steps=4, sample_rate=0.5, **budget)
        for number, _ in enumerate(steps, start=1):
            optimizer.step()
            if number == taken < 4:
                break
        save_file(model.state_dict(), f"{name}.safetensors")

    stays = pd.read_csv("private.csv")
    estimator = mixmin.PrivateClassifier(name="estimator", classes=[0, 1], **budget)
    estimator.fit(stays[["pulse"]], stays["septic"], groups=stays["patient"]).save("estimator")
    Path("estimator.pickle").write_bytes(pickle.dumps(estimator))
    np.save("estimator-probabilities.npy", estimator.predict_proba(stays[["pulse"]]))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    here = Path(__file__).parent.absolute()
    with TemporaryDirectory() as folder, TemporaryDirectory() as cache, chdir(folder):
        os.environ["MIXMIN_CACHE"] = cache
        write_data()
        write_checkpoints()
        make_runs()
        make_runs_with_keys_left_out()
        make_loops_and_an_estimator()
        ledger = Ledger(Path("ledger.sqlite"))
        totals = {name: ledger.total(name).epsilon for name in ledger.data_sets()}
        for decoded in Path().glob("*/private/cache"):
            shutil.rmtree(decoded)
        with tarfile.open(here / f"{mixmin.__version__}.tar.gz", "w:gz") as archive:
            archive.add(".", filter=anonymous)
    record = json.dumps({"totals": totals, "sweep": SWEEP}, indent=1)
    (here / f"{mixmin.__version__}.json").write_text(record + "\n")


if __name__ == "__main__":
    main()
