"""The real stages on the demo's data, with the learned mixture and then with the uniform one."""

from __future__ import annotations

from pathlib import Path

from mixmin.commands.terminal import print_table, print_weights
from mixmin.config import load_config
from mixmin.demo import digits, stays
from mixmin.errors import InputError
from mixmin.evaluate import evaluate
from mixmin.page.attacks import stated_trade_off
from mixmin.pipeline import run
from mixmin.privacy.statement import membership_risk
from mixmin.progress import log
from mixmin.report import report
from mixmin.runs.folder import STATEMENT, WEIGHTS
from mixmin.storage import read_json, remove

_MARKER = ".mixmin-demo"
_DEMOS = {"images": (digits.write_digits, digits.MEANING), "table": (stays.write_stays, stays.MEANING)}


def tour(folder: Path, data: str) -> None:
    _clear(folder)
    write, meaning = _DEMOS[data]
    file = write(folder)
    learned = load_config(file)
    uniform = load_config(file, {"mixture.method": "uniform", "output": folder / "uniform"})
    log.info(meaning)
    release = run(learned)
    log.info("Again with the uniform mixture, which gets all the private training data.")
    run(uniform)
    scores = [(name, evaluate(config)) for name, config in (("learned", learned), ("uniform", uniform))]

    print("\nThe weights, learned privately")
    print_weights(read_json(release / WEIGHTS)["weights"])
    stated = read_json(release / STATEMENT)
    print(f"\nThe guarantee: ε = {stated['epsilon']:g}, δ = {stated['delta']:g}, for {stated['neighbours']}.")
    print(membership_risk(stated_trade_off(stated)))
    print("\nOn held-out records, at the same ε")
    print_table(("Mixture", "Macro AUROC"), [(name, f"{found['macro_auroc']:.3f}") for name, found in scores])
    print(
        f"\nSafe to publish: {release}\nThe config:      {file}\nThe report:      "
        f"{report([learned, uniform])}"
    )


def _clear(folder: Path) -> None:
    """Each demo starts afresh, with a ledger of its own. Nothing but an earlier demo's files is deleted."""
    if folder.exists() and not (folder / _MARKER).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; give the demo another --output")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    for name in ("learned", "uniform", "ledger.sqlite"):
        remove(folder / name)
