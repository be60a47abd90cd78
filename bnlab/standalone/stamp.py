"""Tell bnlab's own untouched output for a model, which may be replaced, from everything else.

Each source file ends in a stamp: digests of the text above it, of the model, and of the model's path
from the folder. The path lets a model that was trained further replace its own code.
"""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bnlab.errors import InputError
from bnlab.graph.load import Source
from bnlab.standalone.weights import Weights

_STAMPED = re.compile(r"(.*\n)// bnlab stamp: text (\w+), model (\w+), path (\w+)\n", re.DOTALL)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


@dataclass(frozen=True)
class Stamp:
    model: str
    path: str

    @classmethod
    def of(cls, source: Source, fingerprint: str, folder: Path) -> "Stamp":
        if not isinstance(source, str | os.PathLike):
            return cls(fingerprint[:12], fingerprint[:12])
        place = Path(os.path.realpath(Path(source).parent), Path(source).name)
        return cls(fingerprint[:12], digest(os.path.relpath(place, os.path.realpath(folder))))

    def on(self, text: str) -> bytes:
        return f"{text}// bnlab stamp: text {digest(text)}, model {self.model}, path {self.path}\n".encode()

    def check_source(self, path: Path, known_without_stamp: Callable[[str], bool]) -> None:
        if not path.is_file():
            return
        text = read(path)
        if stamp := _STAMPED.fullmatch(text):
            if stamp[2] != digest(stamp[1]):
                raise _refusal(path, "has been edited")
            if stamp[3] != self.model and stamp[4] != self.path:
                raise _refusal(path, "holds the code of another model")
        elif not known_without_stamp(text):
            raise _refusal(path, "has been edited, or is not this model's code")


def check_weights(path: Path, new: Weights, header: Path) -> None:
    """A file of weights is untouched if it has the checksum that its header asks for."""
    if not path.is_file() or (old := _bytes(path)) == new.data:
        return
    if len(old) % 4 or f"checksum != {Weights(old, {}).checksum}ULL" not in read(header):
        raise _refusal(path, f"does not hold the weights of {header.name}")


def read(path: Path) -> str:
    return _bytes(path).decode(errors="surrogateescape") if path.is_file() else ""


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _refusal(path, f"can't be read ({error.strerror})") from error


def _refusal(path: Path, why: str) -> InputError:
    return InputError(
        f"'{path}' {why}, so nothing was written. Choose another name (--name) or folder, or replace it with "
        "overwrite=True (--force)."
    )
