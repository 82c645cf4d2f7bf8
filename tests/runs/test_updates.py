"""Data that is sorted, corrected or withdrawn, and the page for a data protection officer."""

import hashlib
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import mixmin
from mixmin.cli import main
from mixmin.errors import Outdated
from mixmin.evaluate import evaluate
from mixmin.privacy.ledger import Ledger
from mixmin.runs.card import WITHDRAWAL
from mixmin.runs.run import open_run
from mixmin.runs.summary import unit_in_words
from tests.tiny import configure

pytestmark = pytest.mark.slow


def reverse(file):
    table = pq.read_table(file)
    pq.write_table(table.take(list(range(len(table)))[::-1]), file)


def test_sorted_tables_need_no_new_charge(finished, charges, caplog):
    evaluate(config := configure(finished, evaluation__release=True))
    before = charges()
    for name in ("private.parquet", "public.parquet"):
        reverse(finished.parent / name)
    mixmin.run(config)
    evaluate(config)
    assert charges() == before
    assert len(before) == 3
    assert "has changed" not in caplog.text


def test_an_unfinished_stage_needs_its_rows_in_their_order(fresh, charges, monkeypatch):
    config = configure(fresh, mixture__method="uniform")
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            mixmin.run(config)
    reverse(fresh.parent / "private.parquet")
    with pytest.raises(Outdated, match="this has changed: the private data"):
        mixmin.run(config)
    reverse(fresh.parent / "private.parquet")
    mixmin.run(config)
    assert len(charges()) == 1


def test_withdrawn_units_are_left_out_and_only_the_operator_hears_of_them(finished, caplog):
    (file := finished.with_name("withdrawn.txt")).write_text("patient-3\nnobody-MARKER\n")
    config = configure(finished, private__exclude=file)
    with pytest.raises(Outdated, match="the private data"):
        mixmin.run(config)
    with open_run(config) as run:
        release, ids = mixmin.run(config, rerun=True), set(run.private_data.records.ids)
    assert ids == {f"patient-{number}" for number in range(300)} - {"patient-3"}
    assert "not in the data: 'nobody-MARKER'" in caplog.text
    assert all(WITHDRAWAL in (release / name).read_text() for name in ("README.md", "privacy.html"))
    published = b"".join(path.read_bytes() for path in release.rglob("*") if path.is_file())
    assert not any(secret in published for secret in (b"MARKER", b"patient-3", b"withdrawn.txt"))


def test_the_card_does_not_tell_whether_anyone_withdrew(finished, charges):
    card = finished.parent / "run/release/README.md"
    assert WITHDRAWAL not in card.read_text()
    (file := finished.with_name("withdrawn.txt")).touch()
    mixmin.run(configure(finished, private__exclude=file))
    assert WITHDRAWAL in card.read_text()
    assert len(charges()) == 2


def test_the_officers_page(finished, charges):
    release = finished.parent / "run/release"
    page = " ".join((release / "privacy.html").read_text().split())
    attack = json.loads((release / "privacy.json").read_text())["attack"]
    assert 0.54 < attack["accuracy"] < 0.554
    for words in (
        "<td>tiny</td>",
        charges()[-1].charged_at[:10],
        hashlib.sha256((release / "model/model.safetensors").read_bytes()).hexdigest(),
        "Each patient:",
        "ε = 1 and δ = 1e-05",
        "2.72 times as likely",
        "1 in 100,000",
        f"right at most <b>{-(-1000 * attack['accuracy'] // 1) / 10:g}%",
        "under more than one id",
    ):
        assert words in page


@pytest.mark.parametrize(
    ("column", "word"),
    [
        *((column, "patient") for column in ("Patient ID", "patient_id", "PatientID", "patient_nbr")),
        ("kid", "kid"),
        ("id", "person"),
        (None, "record"),
    ],
)
def test_the_unit_in_the_users_own_word(column, word):
    assert unit_in_words(column) == word


def test_budget_names_each_runs_folder_and_date(finished, charges, capsys):
    mixmin.run(configure(finished, output=finished.with_name("march"), mixture__method="uniform"))
    assert main(["budget", "--config", str(finished)]) == 0
    last = capsys.readouterr().out.splitlines()[-1].split()
    assert last[:2] == [charges()[-1].charged_at, str(finished.with_name("march"))]


def test_a_users_own_modules_do_not_pass_for_ours(finished):
    for name in ("proxies", "audit", "datasets", "timm"):
        finished.with_name(f"{name}.py").write_text("raise RuntimeError")
    command = [sys.executable, "-m", "mixmin.pretrain", "--config", "run.yaml"]
    done = subprocess.run(command, cwd=finished.parent, capture_output=True, text=True, check=False)
    assert "pretrained already" in done.stderr
