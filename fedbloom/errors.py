"""The failures that fedbloom explains. The command line prints them without a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class FedbloomError(Exception):
    """Says what was wrong, where, and what to do."""


class SettingsError(FedbloomError, ValueError):
    """A setting cannot be used."""


class DataError(FedbloomError, ValueError):
    """A user's file is wrong or ambiguous."""


class ProtocolError(FedbloomError):
    """The server and a client do not run the same algorithm."""


class RefusalError(FedbloomError):
    """A site will not do this. The message holds nothing of its data, so it is passed on."""


class OutOfRangeError(RefusalError):
    """A value is too large for secure aggregation."""


class QuorumError(FedbloomError):
    """Too few clients gave a usable reply."""


class DivergedError(FedbloomError):
    """Training blew up."""

    def __init__(self, message: str) -> None:
        advice = "Try a smaller learning-rate or server-learning-rate, or a tighter max-grad-norm."
        super().__init__(message if advice in message else f"{message} {advice}")


class RunFolderError(FedbloomError):
    """A run folder cannot be read or written."""


class EngineError(FedbloomError):
    """Flower's engine failed. The run can go on from its checkpoint."""


@contextmanager
def explained(kind: type[FedbloomError], what: str, advice: str = "") -> Iterator[None]:
    """Around others' code and files, which fail in many ways."""
    try:
        yield
    except FedbloomError:
        raise
    except Exception as error:
        raise kind(f"{what} ({one_line(error)[:300]}). {advice}".strip()) from error


def nearest(word: str, known: Iterable[str]) -> str:
    """Suggest the few known words that were probably meant, or list them if they are few."""
    known, word = list(known), re.sub(r"\blr\b", "learning-rate", word.lower())
    parts = set(re.findall(r"\w+", word))
    holding = [name for name in known if parts and parts <= set(re.findall(r"\w+", name))]
    close = get_close_matches(word, known, 1) + get_close_matches(word, known, 3, 0.8)
    if (
        close := [word]
        if word in known
        else [*dict.fromkeys([*sorted(holding, key=len), *close])][:3]
    ):
        return f"Did you mean {listed(map(repr, close), 'or')}?"
    if len(known) > 15:
        return f"The nearest are {listed(map(repr, get_close_matches(word, known, 3, 0)))}."
    return f"Choose from {', '.join(known)}."


def listed(names: Iterable[str], joint: str = "and", most: int = 5) -> str:
    """As in a sentence."""
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1:,} more"]
    return f" {joint} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def legible(text: str) -> str:
    """With the bytes of a file name that is not UTF-8 spelt out, as in caf\\xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: str) -> str:
    """Legible, on one line, and without the characters that steer a terminal or end an SVG."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]", " ", legible(text))


def one_line(error: BaseException) -> str:
    """Describe any exception on one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, FedbloomError) else f"{type(error).__name__}: {text}"
