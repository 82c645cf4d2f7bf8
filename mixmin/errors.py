"""The two errors that users meet. The commands turn them into exit status 2 and 3."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from mixmin.privacy.errors import PrivacyRefusal

__all__ = ["InputError", "Outdated", "PrivacyRefusal", "UnsuitedReadout", "explained", "suggest", "under"]

_MAX_LISTED = 12


class InputError(ValueError):
    """A config, a file or an argument cannot be used. The message names the cause."""


class UnsuitedReadout(InputError):
    """The model's layers do not allow this `model.readout`."""


class Outdated(PrivacyRefusal):
    """A stage's result no longer matches its inputs, and only `--rerun` replaces it."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Libraries answer a wrong name, argument or file with any kind of error."""
    try:
        yield
    except (InputError, PrivacyRefusal):
        raise
    except Exception as error:
        raise InputError(f"{what} ({type(error).__name__}: {' '.join(str(error).split())[:400]})") from error


@contextmanager
def under(key: str) -> Iterator[None]:
    """What loads a model speaks of `model.name`, although another key may have named it."""
    try:
        yield
    except (InputError, PrivacyRefusal) as error:
        said = str(error).removeprefix("model.name: ").removeprefix("model: ")
        raise type(error)(f"{key}: {said}") from error


def suggest(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, or else what there is."""
    known = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(name.casefold(), known, n=1, cutoff=0.7):
        return f"did you mean {known[close[0]]!r}?"
    listed = [repr(choice) for choice in known.values()]
    more = ", ..." if len(listed) > _MAX_LISTED else ""
    return f"there are {', '.join(listed[:_MAX_LISTED]) or 'none'}{more}"
