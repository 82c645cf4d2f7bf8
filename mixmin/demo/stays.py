"""Made-up stays in a private hospital and four public ones, two of which mislead."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

MEANING = (
    "The rows are made-up hospital stays. Of the four public hospitals, north is like the private one, south "
    "has other patients, east has its labels the wrong way round, and west gives temperatures in Fahrenheit."
)
_WARDS = {"medical": 0.5, "surgical": -0.5, "cardiac": -0.2}
_CONFIG = """\
task: binary
modality: table
output: learned
private:
  name: stays-demo
  path: stays.csv
  columns: [age, pulse, temperature, lactate, ward]
  labels: septic
  classes: [septic]
  unit: patient
  num_units: 1200
public:
  hospital: {path: public.csv, split_by: site}
privacy: {epsilon: 1, delta: 1e-5, ledger: ledger.sqlite}
split: {test: 0.4}
mixture: {input_shift: true}
evaluation: {resamples: 1000, geometry: false}
compute: {cache: cache}
"""


def write_stays(folder: Path) -> Path:
    """Write the two tables and a config for them, and return the config's path."""
    north, south, east, west = (_stays(1500, seed, mean_age=40 if seed == 2 else 62) for seed in range(1, 5))
    east["septic"] = east["septic"].map({"yes": "no", "no": "yes"})
    west["temperature"] = (32 + 1.8 * west["temperature"]).round(1)
    sites = {"north": north, "south": south, "east": east, "west": west}
    folder.mkdir(parents=True, exist_ok=True)
    public = pd.concat([rows.assign(site=name) for name, rows in sites.items()])
    public.to_csv(folder / "public.csv", index=False)
    private = _stays(1600, 0, mean_age=62).assign(patient=[f"P{row % 1200:04}" for row in range(1600)])
    private.to_csv(folder / "stays.csv", index=False, na_rep="NA")
    (folder / "run.yaml").write_text(_CONFIG, encoding="utf-8")
    return folder / "run.yaml"


def _stays(count: int, seed: int, *, mean_age: float) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    age, pulse = random.normal(mean_age, 14, count).clip(18, 99).round(), random.normal(85, 16, count).round()
    temperature, lactate = (
        random.normal(37.2, 0.9, count).round(1),
        random.lognormal(0.4, 0.5, count).round(1),
    )
    ward = random.choice(list(_WARDS), count)
    risk = (age - 60) / 25 + (pulse - 85) / 30 + 1.8 * np.abs(temperature - 37) + np.log(lactate) - 3
    is_septic = risk + [_WARDS[name] for name in ward] + random.logistic(size=count) > 0
    return pd.DataFrame(
        {
            "age": age,
            "pulse": pulse,
            "temperature": temperature,
            "lactate": np.where(random.random(count) < 0.4, np.nan, lactate),
            "ward": ward,
            "septic": np.where(is_septic, "yes", "no"),
        }
    )
