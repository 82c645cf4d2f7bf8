"""Rule 6: charge, then compute."""

import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixmin import PrivacyRefusal
from mixmin.privacy.accounting import budget_mu, full_batch
from mixmin.privacy.ledger import DataSet, Ledger, Request
from mixmin.privacy.ledger.file import transaction
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Interval
from tests.second_accountant import tight_epsilon

TERMS = DataSet("scans", "patient", 0.2, 1e-5)


def request(run, epsilon=1.0, low=0.0, high=0.8, *, released=True, name="finetune", plan=None):
    query = Query(name, "train", Interval(low, high), full_batch(budget_mu(epsilon, 1e-5), 1))
    return Request(run, name, plan or run, released, {}, (query,))


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.sqlite")


def test_disjoint_intervals_cost_their_maximum_and_shared_ones_add_up(ledger):
    ledger.charge(TERMS, request("a", high=0.3))
    ledger.charge(TERMS, request("b", low=0.3))
    assert ledger.total("scans").epsilon == pytest.approx(1, abs=0.002)
    ledger.charge(TERMS, request("c", low=0.29, high=0.3))
    assert 1.45 < ledger.total("scans").epsilon < 2


@settings(derandomize=True, max_examples=12, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([0.3, 1, 2]), st.sampled_from([0, 0.2, 0.5]), st.sampled_from([0.1, 0.3])),
        min_size=1,
        max_size=5,
    )
)
def test_the_total_never_falls_and_is_never_below_a_second_accountants(tmp_path_factory, runs):
    ledger, totals = Ledger(tmp_path_factory.mktemp("ledger") / "ledger.sqlite"), []
    for number, (epsilon, low, width) in enumerate(runs):
        ledger.charge(TERMS, request(str(number), epsilon, low, low + width))
        totals.append(ledger.total("scans").epsilon)
    assert totals == sorted(totals)
    queries = [charge.queries[0] for charge in ledger.charges("scans")]
    for position in (0, 0.2, 0.5):
        seen = [vars(query.mechanism) for query in queries if position in query.interval]
        assert totals[-1] >= tight_epsilon(seen, 1e-5) - 2e-3


def test_the_cap_refuses_charges_nothing_and_outlives_its_config(ledger):
    ledger.charge(replace(TERMS, lifetime_epsilon=1.2), request("a"))
    with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
        ledger.charge(TERMS, request("b"))
    assert len(ledger.charges("scans")) == 1


def test_half_a_run_is_not_begun(ledger):
    with pytest.raises(PrivacyRefusal):
        ledger.charge(
            replace(TERMS, lifetime_epsilon=1), request("a", 0.1, name="first"), request("a", 2).queries
        )
    assert ledger.charges("scans") == []


def test_runs_that_race_cannot_overspend_together(ledger):
    def try_to_charge(run):
        try:
            return bool(Ledger(ledger.path).charge(replace(TERMS, lifetime_epsilon=2), request(str(run))))
        except PrivacyRefusal:
            return False

    with ThreadPoolExecutor(8) as pool:
        admitted = sum(pool.map(try_to_charge, range(8)))
    assert 2 <= admitted == len(ledger.charges("scans")) < 8
    assert ledger.total("scans").epsilon <= 2


@pytest.mark.parametrize(
    ("change", "named"), [({"unit": "image"}, "private.unit"), ({"test_share": 0.3}, "split.test")]
)
def test_the_unit_and_the_test_interval_are_pinned(ledger, change, named):
    ledger.charge(TERMS, request("a"))
    with pytest.raises(PrivacyRefusal, match=named):
        ledger.charge(replace(TERMS, **change), request("b"))


def test_an_unreleased_run_is_listed_and_outside_the_total(ledger):
    ledger.charge(TERMS, request("a", released=False))
    assert [charge.released for charge in ledger.charges("scans")] == [False]
    assert ledger.total("scans") is None


def test_a_key_is_erased_from_the_file_when_its_mechanism_ends(ledger):
    charge = ledger.charge(TERMS, request("a"))
    assert charge.key.material in ledger.path.read_bytes()
    ledger.finish(charge, "output")
    assert not any(charge.key.material in file.read_bytes() for file in ledger.path.parent.iterdir())
    with pytest.raises(PrivacyRefusal):
        ledger.finish(charge, "another output")


def test_only_its_owner_reads_a_new_ledger(ledger):
    assert ledger.split_key("scans") == ledger.split_key("scans") != ledger.split_key("others")
    assert ledger.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda whole: b"", lambda whole: whole[:5000], lambda whole: b"x" * len(whole)]
)
def test_a_damaged_ledger_is_reported_and_never_reset(ledger, damage):
    ledger.charge(TERMS, request("a"))
    ledger.path.write_bytes(damaged := damage(ledger.path.read_bytes()))
    with pytest.raises(PrivacyRefusal, match="not been changed or reset"):
        ledger.charge(TERMS, request("b"))
    assert ledger.path.read_bytes() == damaged


def test_a_newer_format_is_refused(ledger):
    ledger.split_key("scans")
    with closing(sqlite3.connect(ledger.path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(PrivacyRefusal, match="format 99"):
        ledger.charges("scans")


def test_a_plan_that_has_begun_cannot_be_traded_for_another_under_the_cap(ledger):
    capped, rest = replace(TERMS, lifetime_epsilon=1), request("a", 0.9)
    ledger.charge(capped, request("a", 0.3, name="first"), rest.queries)
    with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
        ledger.charge(capped, request("b", 0.3))
    ledger.charge(capped, rest)
    assert ledger.total("scans").epsilon <= 1


def test_runs_far_larger_than_the_first_total_less_than_their_sum(ledger):
    for epsilon in (0.5, 1, 2, 8):
        ledger.charge(TERMS, request(str(epsilon), epsilon))
    tight = tight_epsilon(
        [vars(charge.queries[0].mechanism) for charge in ledger.charges("scans")], 1e-5, about=8
    )
    assert tight < ledger.total("scans").epsilon < 11.5


def test_a_share_without_hard_links_will_do(ledger, monkeypatch):
    monkeypatch.delattr("os.link")
    ledger.charge(TERMS, request("a"))
    assert len(ledger.charges("scans")) == 1
    assert ledger.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
def test_an_erased_key_is_in_no_file_nor_in_the_blocks_of_a_deleted_journal(ledger, mode):
    charge = ledger.charge(TERMS, request("a"))
    with closing(sqlite3.connect(ledger.path)) as database:
        database.execute(f"PRAGMA journal_mode = {mode}")
    with transaction(ledger.path):
        pass
    # SQLite takes up this file, and the open handle shows its blocks after it has been deleted.
    with ledger.path.with_name("ledger.sqlite-journal").open("w+b") as journal:
        journal.write(bytes(8))
        journal.flush()
        ledger.finish(charge, "result")
        left = journal.read()
    assert len(left) > 4096
    assert not any(left)
    assert not any(charge.key.material in file.read_bytes() for file in ledger.path.parent.iterdir())
    assert not list(ledger.path.parent.glob("*-journal"))


@pytest.mark.parametrize("epsilon", [1, 0.5])
def test_the_manuals_totals_for_monthly_updates(ledger, epsilon):
    totals = []
    for month in range(12):
        ledger.charge(replace(TERMS, lifetime_epsilon=5), request(str(month), epsilon))
        totals.append(f"{math.ceil(100 * ledger.total('scans').epsilon - 1e-6) / 100:.2f}")
    manual = (Path(__file__).parents[2] / "docs/updates.md").read_text(encoding="utf-8")
    assert f"| {epsilon} | {totals[0]} | {totals[3]} | {totals[11]} |" in manual
