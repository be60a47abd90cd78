"""Starter files: a right implementation of each mode, in each calling convention, for users to edit."""

import shlex
from dataclasses import asdict
from pathlib import Path

import jinja2

from bnlab.errors import InputError
from bnlab.graph.writing import write_files
from bnlab.verify.suite.modes import mode_named

_TEMPLATES = {".py": "starter.py.j2", ".cu": "native.j2", ".c": "native.j2"}


def starter(suffix: str, mode: str = "inference") -> str:
    if suffix not in _TEMPLATES:
        raise InputError(
            f"There is no starter for {suffix!r} files. End the name with {', '.join(_TEMPLATES)}."
        )
    name = "inference.cu.j2" if (suffix, mode) == (".cu", "inference") else _TEMPLATES[suffix]
    text = Path(__file__).with_name(name).read_text(encoding="utf-8")
    template = jinja2.Template(text, trim_blocks=True, keep_trailing_newline=True)
    return template.render(
        asdict(mode_named(mode)), mode=mode, cuda=suffix == ".cu", backward="backward" in mode
    )


def write_starter(path: Path, mode: str = "inference") -> str:
    """Writes a new file, and returns the commands that check it."""
    text = starter(path.suffix, mode)
    if path.exists():
        raise InputError(f"{path} exists already, and was left alone. Choose another name.")
    write_files({path: text.encode()})
    library = str(path.with_suffix(".so"))
    target = {".py": f"{path}:batch_norm", ".cu": str(path), ".c": f"{library}:batch_norm"}[path.suffix]
    build = (
        [["cc", "-O2", "-shared", "-fPIC", str(path), "-o", library, "-lm"]] if path.suffix == ".c" else []
    )
    return "\n".join(map(shlex.join, [*build, ["bnlab", "check", target, "--mode", mode]]))
