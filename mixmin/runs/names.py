"""One data set has one name. Under a second, its total and its cap would start again."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable

from mixmin.errors import PrivacyRefusal
from mixmin.privacy.ledger import Charge, DataSet, Ledger
from mixmin.runs.fingerprint import PRIVATE_CODES, Fingerprint


def require_one_name(ledger: Ledger, name: str, digests: Callable[[], Fingerprint]) -> None:
    """A name that has been charged stays good. `digests` gives those of the records, as a charge has them."""
    if _spent(ledger, name):
        return
    # Two spellings that each have a cap and no charge would otherwise refuse each other for good.
    capped = set() if name in (with_caps := ledger.capped()) else with_caps
    spent = {other: _spent(ledger, other) for other in ledger.data_sets()}
    others = {other: charges for other, charges in spent.items() if charges or other in capped}
    ours = {value for key, value in digests().items() if key != PRIVATE_CODES} if others else set()
    for other, charges in others.items():
        if _letters(other) == _letters(name):
            raise PrivacyRefusal(
                f"the name {name!r} is another spelling of {other!r} in the ledger {ledger.path}, and would "
                f"start a new total. Write {other!r} or, if these are other people, a name that says so"
            )
        if any(ours.intersection(charge.fingerprint.values()) for charge in charges):
            raise PrivacyRefusal(
                f"the ledger {ledger.path} has charged these records under the name {other!r}, and {name!r} "
                f"would start a new total. Write {other!r}"
            )


def set_cap(ledger: Ledger, data_set: DataSet) -> None:
    """Another spelling must not get a cap of its own."""
    if data_set.lifetime_epsilon is not None:
        require_one_name(ledger, data_set.name, dict)
        ledger.set_cap(data_set)


def _spent(ledger: Ledger, name: str) -> list[Charge]:
    return [charge for charge in ledger.charges(name) if charge.released and charge.queries]


def _letters(name: str) -> str:
    """With their marks, which in many scripts are the vowels."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(one for one in folded if unicodedata.category(one)[0] in "LMN")
