"""The league's table rows. One site is private, and the others are public."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from experiments.league.row import Folders, Row
from experiments.league.table_arms import Sites, TableProblem

_SEEDS = 8
"""Twice round the four folds."""
_ROWS_OF_A_PUBLIC_STATE = 2000
_STATES = {"MA": "Massachusetts", "NV": "Nevada", "ND": "North Dakota"}
_ACS_CODES = ("COW", "MAR", "OCCP", "POBP", "RELP", "SEX", "RAC1P")
ACS, ACS_LABEL = "acs_income/acs_income_2018", "income_over_50k"
ACS_INPUTS: dict[str, Any] = dict.fromkeys(("AGEP", "SCHL", "WKHP")) | {
    code: {"kind": "category"} for code in _ACS_CODES
}
_ADULT_RANGES = {
    "age": (17, 90),
    "education-num": (1, 16),
    "capital-gain": (0, 99_999),
    "capital-loss": (0, 5000),
    "hours-per-week": (1, 99),
}
_DEATH_OR_HOSPICE = (11, 13, 14, 19, 20, 21)
_PAYERS = ("MC", "HM", "SP", "BC", "MD")


def sepsis(folders: Folders, hospital: str, *, hourly: bool = False) -> Sites:
    rows = read(folders, "sepsis2019/hours" if hourly else "sepsis2019/stays")
    label = "SepsisLabel" if hourly else "sepsis_later"
    inputs = _all_but(rows, "hospital", "patient_id", "hours_recorded", label)
    return _sites(rows, "hospital", hospital, label, inputs, unit="patient_id")


def acs(folders: Folders, state: str) -> Sites:
    rows = read(folders, ACS)
    others = rows[~rows["state"].isin(list(_STATES))].sample(frac=1, random_state=0)
    public = others.groupby("state").head(_ROWS_OF_A_PUBLIC_STATE).rename(columns={"state": "site"})
    return Sites(rows[rows["state"] == state], public, ACS_LABEL, ACS_INPUTS)


def heart(folders: Folders, hospital: str) -> Sites:
    rows = read(folders, "heart4/heart4")
    rows = rows.assign(chol=rows["chol"].replace(0, np.nan))
    codes = {code: {"kind": "category"} for code in ("cp", "restecg", "slope", "thal")}
    return _sites(rows, "site", hospital, "disease", _all_but(rows, "site", "num", "disease") | codes)


def diabetes(folders: Folders, payer: str) -> Sites:
    """The data names no hospitals, so a patient's first payer stands for the site."""
    rows = read(folders, "diabetes130/diabetes130")
    rows = rows[~rows["discharge_disposition_id"].isin(_DEATH_OR_HOSPICE)].sort_values("encounter_id")
    payers = rows["payer_code"].where(rows["payer_code"].isin(_PAYERS), "other")
    rows = rows.assign(payer_code=payers.groupby(rows["patient_nbr"]).transform("first"))
    inputs = _all_but(rows, "encounter_id", "patient_nbr", "payer_code", "readmitted", "readmitted_30d")
    inputs |= {name: {"kind": "category"} for name in inputs if name.endswith("_id") or "diag_" in name}
    return _sites(rows, "payer_code", payer, "readmitted_30d", inputs, unit="patient_nbr")


def adult(folders: Folders) -> Sites:
    """The categories are those of the data set's description, and the test set is the official one."""
    rows = read(folders, "adult/adult")
    inputs: dict[str, Any] = {
        name: {"range": _ADULT_RANGES[name]}
        if name in _ADULT_RANGES
        else {"categories": sorted(rows[name].dropna().unique())}
        for name in _all_but(rows, "fnlwgt", "split", "income_over_50k")
    }
    return Sites(rows, None, "income_over_50k", inputs, is_test=rows["split"].eq("test").to_numpy())


def eicu(folders: Folders) -> Sites:
    """As exported, but for the time of discharge, which gives the outcome away."""
    rows = read(folders, "eicu_demo/stays").dropna(subset="hospitaldischargestatus")
    rows = rows.assign(died=rows.pop("hospitaldischargestatus").eq("Expired").astype(int))
    inputs = _all_but(rows, "uniquepid", "patientunitstayid", "hospitaldischargeoffset", "died")
    return Sites(rows, None, "died", inputs, "uniquepid")


def wide_sepsis(folders: Folders) -> Sites:
    rows = read(folders, "sepsis2019/stays")
    inputs = _all_but(rows, "hospital", "patient_id", "hours_recorded", "sepsis_later")
    noise = pd.DataFrame(
        np.random.default_rng(0).normal(size=(len(rows), 200)).round(2), rows.index
    ).add_prefix("noise ")
    variants = {"with 200 columns of noise": [*inputs, *noise]}
    return Sites(rows.join(noise), None, "sepsis_later", inputs, "patient_id", variants=variants)


def income(folders: Folders, excerpt: str) -> Sites:
    rows = read(folders, "acs_nist/acs_nist")
    rows = rows[rows["PINCP"] > 0].assign(log_income=lambda own: np.log(own["PINCP"]))
    codes = (
        "SEX",
        "MSP",
        "HISP",
        "RAC1P",
        "HOUSING_TYPE",
        "OWN_RENT",
        "INDP",
        "DREM",
        "DPHY",
        "DEYE",
        "DEAR",
    )
    inputs = dict.fromkeys(("AGEP", "EDU", "NOC", "NPF")) | {code: {"kind": "category"} for code in codes}
    return replace(_sites(rows, "excerpt", excerpt, "log_income", inputs), task="regression")


@cache
def read(folders: Folders, name: str) -> pd.DataFrame:
    return pd.read_parquet(folders.file(f"tables/{name}.parquet"))


def _all_but(rows: pd.DataFrame, *others: str) -> dict[str, Any]:
    return {name: None for name in rows.columns if name not in others}


def _sites(
    rows: pd.DataFrame, column: str, own: str, label: str, inputs: dict[str, Any], unit: str | None = None
) -> Sites:
    is_private = rows[column] == own
    return Sites(rows[is_private], rows[~is_private].assign(site=rows[column]), label, inputs, unit)


def _row(
    name: str,
    title: str,
    sites: Callable[[Folders], Sites],
    metric: str = "AUROC",
    shared: str | None = None,
) -> Row:
    made = cache(sites)

    def problem(folders: Folders, seed: int) -> TableProblem:
        return TableProblem(made(folders), folders.work / (name if shared is None else shared), seed)

    return Row(
        name, title, metric, lambda folders, seed: problem(folders, seed).arms(), seeds=_SEEDS, trial=problem
    )


ROWS = [
    *(_row(f"stays-{own}", f"Sepsis stays, hospital {own}", partial(sepsis, hospital=own)) for own in "AB"),
    *(
        _row(f"hours-{own}", f"Sepsis hours, hospital {own}", partial(sepsis, hospital=own, hourly=True))
        for own in "AB"
    ),
    *(
        _row(f"acs-{state}", f"ACS income, {name}", partial(acs, state=state), shared="acs")
        for state, name in _STATES.items()
    ),
    *(
        _row(f"heart-{site}", f"Heart disease, {name}", partial(heart, hospital=site))
        for site, name in (
            ("cleveland", "Cleveland"),
            ("hungarian", "Budapest"),
            ("switzerland", "Switzerland"),
            ("va", "Long Beach"),
        )
    ),
    _row("diabetes", "Diabetes-130, Medicare patients", partial(diabetes, payer="MC")),
    _row("adult", "Adult, no public set", adult),
    _row("eicu", "eICU demo, columns by name alone", eicu),
    _row("sepsis-names", "Sepsis stays, both hospitals, columns by name alone", wide_sepsis),
    _row("log-income", "Log income, Massachusetts", partial(income, excerpt="massachusetts"), "R²"),
]
