"""The record of what each data set has spent, and the keeper of its secret keys.

`ledger` has the operations. Each is one transaction on the `file`, over the rows that `entries` describes,
and a charge must first pass `admission`.
"""

from mixmin.privacy.ledger.admission import cohort_of
from mixmin.privacy.ledger.entries import (
    RECORD,
    STEPS_TAKEN,
    UNNAMED_UNIT,
    Charge,
    DataSet,
    Planned,
    Request,
    Total,
)
from mixmin.privacy.ledger.ledger import Ledger

__all__ = [
    "RECORD",
    "STEPS_TAKEN",
    "UNNAMED_UNIT",
    "Charge",
    "DataSet",
    "Ledger",
    "Planned",
    "Request",
    "Total",
    "cohort_of",
]
