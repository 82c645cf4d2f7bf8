"""Whether the unit is the person. If it is less than that, the guarantee is weaker than it reads."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations, islice

from mixmin.config.data import Data, Private
from mixmin.data.cells import folded
from mixmin.data.tables.row import Row

_PEOPLE = (
    "patient|subject|person|user|customer|client|member|participant|respondent|student|employee|individual"
    "|donor|author|sender|speaker|reviewer|owner|mailbox|beneficiary"
)
# Alone, these mean other things too.
_SHORT = "pat|pt|subj|sub|usubj|cust|bene|account|child|encounter|admission|hadm|stay|icustay"
_STAYS = "encounter|admission|stay|account|child"
_ID = "(?:ids?|identifier|uu?id|guid|key|code|hash|name|email|number|nbr|num|no|nr|#)"
_PERSON = re.compile(
    r"(?:unique|hashed|anon|anonymous|anonymi[sz]ed|pseudo|deid|study|source|local|id)?"
    rf"(?:(?:{_PEOPLE})(?:(?:unitstay|healthsystemstay|study|unique)?{_ID})?|(?:{_SHORT}){_ID}"
    rf"|(?:mrn|ssn|empi|pid|eid|seqn|email|emailaddress|medicalrecord){_ID}?|(?:nhs|hospital)(?:number|no))"
)
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0+$")
_MAX_NAMED = 3


@lru_cache(maxsize=2**14)
def names_a_person(column: str) -> bool:
    """Whether a column of this name says whose record a row is, as `PatientID` does and `patient_age` not."""
    return _PERSON.fullmatch(re.sub(r"[ .-]", "", folded(column))) is not None


def unit_in_words(column: str | None) -> str:
    """`patient` for the column `Patient ID`, `patient_id` or `PatientID`."""
    if column is None:
        return "record"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_.-]+", " ", column).lower().strip()
    # In a path, `folder` and `owner` hold a person's folder, and say nothing of who that is.
    if (word := re.sub(r"(^| )(id|uid|no|nr|nbr|number|key)$", "", words)) in ("", "folder", "owner"):
        return "person"
    if names_a_person(column) and not re.fullmatch(f"{_PEOPLE}|{_STAYS}", word):
        return match[0] if (match := re.search(f"{_STAYS}|{_PEOPLE}", word)) else "person"
    return "unit" if word in ("record", "row") else word


def leaves_unit_out(spec: Data) -> bool:
    """`unit: null` says aloud that each record is a unit."""
    return isinstance(spec, Private) and "unit" not in spec.model_fields_set


def unit_doubt(spec: Data, evidence: str, unit: str) -> str:
    return (
        f"{spec.path}: {evidence}, and private.unit is left out, so the guarantee would cover one record and "
        f"not one person; set `unit: {unit}`, or `unit: null` if each record is to be a unit"
    )


def person_doubts(spec: Data, row: Row) -> tuple[str, ...]:
    if not leaves_unit_out(spec):
        return ()
    # A file that lies in nobody's folder has None as its `owner`.
    names = [name for name, cell in row.cells.items() if cell is not None and names_a_person(name)]
    if not names:
        return ()
    # Mail has a subject too, which is no person.
    name = "sender" if "sender" in names else names[0]
    return (unit_doubt(spec, f"{name!r} seems to say whose each record is", name),)


def loosely(unit: str) -> str:
    """An id without its case, its punctuation, its leading zeros and its decimal zeros."""
    return re.sub(r"[\W_]+", "", re.sub(r"(?<!\d)0+(?=\d)", "", _ZERO_DECIMALS.sub("", folded(unit))))


class Lookalikes:
    """Some ids, among which the other spellings of an id are found."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._groups: defaultdict[str, list[str]] = defaultdict(list)
        for unit in dict.fromkeys(ids):
            self._groups[loosely(unit)].append(unit)

    def of(self, unit: str) -> str | None:
        return next((one for one in self._groups.get(loosely(unit), ()) if _may_be_one(unit, one)), None)

    def pairs(self) -> Iterable[tuple[str, str]]:
        pairs = (pair for group in self._groups.values() for pair in combinations(group, 2))
        return (pair for pair in pairs if _may_be_one(*pair))


def _may_be_one(first: str, second: str) -> bool:
    """Of ids that are loosely equal. Punctuation tells apart addresses, -7 and 7, and site 1-12 and 11-2."""
    if "@" in first and "@" in second:
        return first.casefold().strip("<>'\",;") == second.casefold().strip("<>'\",;")
    if first.lstrip("-") == second.lstrip("-") and first.lstrip("-").isdigit():
        return False
    numbers = [[run.lstrip("0") for run in re.findall(r"\d+", unit)] for unit in (first, second)]
    return numbers[0] == numbers[1] or min(map(len, numbers)) == 1


def lookalike_doubts(
    ids: Iterable[str], origin: str, withdrawn: frozenset[str] = frozenset()
) -> tuple[str, ...]:
    """One person under two ids is two units, and a withdrawal of one leaves the other in."""
    found = (pair for pair in Lookalikes(ids).pairs() if not withdrawn.issuperset(pair))
    pairs = [f"{first!r} and {second!r}" for first, second in islice(found, _MAX_NAMED + 1)]
    if not pairs:
        return ()
    named = "; ".join(pairs[:_MAX_NAMED]) + ", and more" * (len(pairs) > _MAX_NAMED)
    return (
        f"{origin}: these ids look alike but count as different units: {named}. Spell each person's id in "
        "one way, or if they are different people, let their ids differ in a letter",
    )
