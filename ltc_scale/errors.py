"""The error that users see as one message, without a traceback."""

import difflib
import sys
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class SharedError(UserError):
    """All ranks raise this at the same point, so that a job of many can print it once."""


class ReportedError(UserError):
    """It has been printed already."""


def note(text: str) -> None:
    """Something that the user should know, apart from a command's output."""
    print(text, file=sys.stderr, flush=True)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else all of them."""
    known = list(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."
