"""Arrays named on a command line, matched to a model's inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bnlab.errors import InputError
from bnlab.verify.files import load_array, load_arrays


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    """Each argument is a file, a folder, or NAME=FILE. Arrays are matched by name, or else in order."""
    found: list[tuple[str, Any]] = []
    for argument in arguments:
        if name := next((name for name in names if argument.startswith(f"{name}=")), None):
            found.append((name, load_array(argument.removeprefix(f"{name}="))))
        elif numbered := sorted(Path(argument).glob("input_*.pb"), key=lambda f: (len(f.name), f.name)):
            found += [item for file in numbered for item in load_arrays(file).items()]  # ONNX's test data
        else:
            found += load_arrays(argument).items()
    by_name = dict(found)
    if by_name.keys() >= set(names) and len(by_name) == len(found):
        return {name: by_name[name] for name in names}
    in_order = len(found) == len(names) and all(
        n not in names or n == names[i] for i, (n, _) in enumerate(found)
    )
    if not in_order:
        raise InputError(
            f"The model's inputs are {list(names)}, but the files hold {[name for name, _ in found]}. "
            "Give one array for each, in order or as NAME=FILE."
        )
    return {name: array for name, (_, array) in zip(names, found, strict=True)}
