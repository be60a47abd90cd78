"""Finds the line of the user's own code that a message is about."""

import contextlib
import linecache
import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

Place = tuple[str, int | None]
_LIBRARIES = (
    *(f"{folder}{os.sep}" for folder in (torch.__path__[0], Path(__file__).parents[1])),
    *(contextlib.__file__, "<eval_with_key>", "<frozen "),
)


def place_in(frames: Iterable[Any]) -> Place | None:
    """The innermost line that is the user's own."""
    own = [
        f for f in frames if isinstance(f, traceback.FrameSummary) and not f.filename.startswith(_LIBRARIES)
    ]
    return (own[-1].filename, own[-1].lineno) if own else None


def origin(error: BaseException) -> Place | None:
    return place_in(traceback.extract_tb(error.__traceback__))


def caller() -> Place | None:
    return place_in(traceback.extract_stack())


def quote(place: Place | None) -> str:
    if place is None:
        return ""
    return f"\n  {place[0]}, line {place[1]} | {linecache.getline(place[0], place[1] or 0).strip()}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
