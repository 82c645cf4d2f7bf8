"""Record what a release stores and offers: VERSION.tar.gz and VERSION.json, beside this file.

Run it once for each release, with that release's code:

    git worktree add ../released COMMIT
    PYTHONPATH=../released python tests/released/make_fixtures.py

All data is made up here. The ledger's keys protect nothing.
"""

import io
import json
import os
import shutil
import tarfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import interface
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import audit.cli
import audit.options
import mixmin.cli
from mixmin.privacy.ledger import Ledger

NAMES = [
    *(f"mixmin:{name}" for name in mixmin.__all__),
    *(f"mixmin.{name}:{name}" for name in ("learn_weights", "pretrain", "finetune", "evaluate", "report")),
    *(f"mixmin.errors:{name}" for name in ("InputError", "PrivacyRefusal")),
    *(f"mixmin.mixture:{name}" for name in ("Mixture", "cap_weights", "exact_optimum", "mixture_loss")),
    *(
        f"mixmin.evaluation:{name}"
        for name in ("Estimate", "auroc", "bootstrap_auroc", "bootstrap_perplexity", "macro_auroc")
    ),
    *(f"audit:{name}" for name in audit.__all__),
    "proxies:Proxy",
    "proxies.text:TextProxies",
]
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


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    here = Path(__file__).parent.absolute()
    with TemporaryDirectory() as folder, TemporaryDirectory() as cache, chdir(folder):
        os.environ["MIXMIN_CACHE"] = cache
        write_data()
        make_runs()
        ledger = Ledger(Path("ledger.sqlite"))
        totals = {name: ledger.total(name).epsilon for name in ledger.data_sets()}
        for decoded in Path().glob("*/private/cache"):
            shutil.rmtree(decoded)
        with tarfile.open(here / f"{mixmin.__version__}.tar.gz", "w:gz") as archive:
            archive.add(".", filter=anonymous)
    record = {
        "totals": totals,
        "sweep": SWEEP,
        "python": {name: interface.describe(name) for name in NAMES},
        "mixmin": {name: interface.flags(mixmin.cli.main, name) for name in mixmin.cli.COMMANDS},
        "mixmin-audit": {name: interface.flags(audit.cli.main, name) for name in audit.options.GAMES},
        "config": interface.config_keys(),
    }
    sections = (
        f' "{name}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in own.items())
        + "\n }"
        if isinstance(own, dict)
        else f' "{name}": {json.dumps(own)}'
        for name, own in record.items()
    )
    (here / f"{mixmin.__version__}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
