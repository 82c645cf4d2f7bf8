"""Made-up stays, in which the risk rises with age and with a pulse far from 80."""

import numpy as np
import pandas as pd
import yaml

WARDS = {"MICU": 0.8, "SICU": -0.8, "CCU": 0.0}
COLUMNS = ["age", "pulse", "ward", "smoker"]


def stays(count, seed, sign=1):
    rng = np.random.default_rng(seed)
    age, pulse = rng.integers(20, 90, count), rng.normal(80, 15, count).round(1)
    ward, smoker = rng.choice(list(WARDS), count), rng.random(count) < 0.3
    risk = sign * ((age - 55) / 15 + np.abs(pulse - 80) / 10 + [WARDS[name] for name in ward] + smoker - 1.5)
    return pd.DataFrame(
        {
            "patient": [f"p{seed}-{row % (count * 3 // 4)}" for row in range(count)],
            "age": age,
            "pulse": np.where(rng.random(count) < 0.1, np.nan, pulse),
            "ward": ward,
            "smoker": smoker,
            "septic": (risk + rng.logistic(size=count) > 0).astype(int),
            "days": (10 + 2 * risk + rng.normal(size=count)).round(2),
            "course": np.array(["mild", "middling", "grave"])[
                np.digitize(risk + rng.normal(size=count), [-1, 1])
            ],
        }
    )


def write_run(folder, count=3000, **sections):
    """Write the tables and run.yaml, whose top-level keys `sections` replace, and return its path."""
    stays(count, 0).to_csv(folder / "private.csv", index=False)
    sites = [stays(600, 1).assign(site="alike"), stays(600, 2, sign=-1).assign(site="turned")]
    pd.concat(sites).to_parquet(folder / "public.parquet", index=False)
    private = {"name": "stays", "path": "private.csv", "unit": "patient", "columns": COLUMNS}
    settings = {
        "task": "binary",
        "modality": "table",
        "output": "run",
        "public": {"other": {"path": "public.parquet", "split_by": "site"}},
        "privacy": {"epsilon": 2, "delta": 1e-5, "insecure_seed": 0},
        "evaluation": {"resamples": 100},
    }
    private |= {"labels": "septic", "classes": ["septic"]} | sections.pop("private", {})
    (folder / "run.yaml").write_text(yaml.safe_dump(settings | {"private": private} | sections))
    return folder / "run.yaml"
