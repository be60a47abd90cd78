"""What each parameter of someone's CUDA stands for: as they say, or else as its name does."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bnlab.dtypes import FLOATS
from bnlab.errors import InputError
from bnlab.runtime.emulator.signature import Parameter
from bnlab.verify.adapters.launch import SIZES, evaluate
from bnlab.verify.suite.modes import MODES
from bnlab.verify.suite.names import canonical, undecorated

# Their name -> ours. Ours is a role, arithmetic on the sizes, "null" or "zeros(length)".
Meanings = dict[str, str]

_FORWARD = ("x", "y", "scale", "bias", "residual")
_STATISTICS = ("running_mean", "running_var", "mean", "var", "inv_std")
_GRADIENTS = ("dy", "dx", "x", "scale", "mean", "inv_std", "var", "dscale", "dbias")
ARRAYS = {
    "inference": (*_FORWARD, "mean", "var", "inv_std", "std"),
    "train": (*_FORWARD, *_STATISTICS),
    "running": (*_FORWARD, *_STATISTICS, "new_mean", "new_var"),
    "backward": _GRADIENTS,
    "backward_eval": _GRADIENTS,
}
_SETTINGS = {"inference": ("eps", "relu"), "train": ("eps", "momentum", "relu")}
_SETTINGS |= {"running": _SETTINGS["train"], "backward": ("eps",), "backward_eval": ("eps",)}
# What each mode can't do without: one name of each group.
_NEEDED = {
    "inference": ("x", "mean", "var inv_std std"),
    "train": ("x",),
    "running": ("x", "running_mean", "running_var"),
    "backward": ("dy", "x", "mean", "inv_std var"),
    "backward_eval": ("dy", "inv_std var"),
}
# Names that projects use for different sizes.
_DOUBTFUL = {
    "n": ("N", "total", "C", "count", "inner"),
    "num": ("N", "total"),
    "count": ("count", "total"),
    "size": ("total", "inner", "count"),
    "innersize": ("inner", "count"),
    "dim": ("inner", "C", "C*inner"),
    "d": ("C",),
    "m": ("count", "N"),
    "l": ("inner",),
    "h": ("H", "inner", "C"),
}
ZEROS = re.compile(r"zeros\((.+)\)")
_MAX_READINGS = 24


def readings(
    name: str, parameters: Sequence[Parameter], mode: str, given: Mapping[str, str]
) -> list[Meanings]:
    """Each way to fill the parameters that their names allow. There is one, unless a size is in doubt."""
    by_name = {p.name: p for p in parameters}
    if unknown := [key for key in given if key not in by_name and key not in {*_SETTINGS[mode]} - {"relu"}]:
        raise InputError(f"{name} has no parameter {unknown[0]!r} to bind. It has: {', '.join(by_name)}.")
    meanings = {key: _stated(name, by_name[key], ours, mode) for key, ours in given.items() if key in by_name}
    free = [p for p in parameters if p.name not in meanings]
    numbers = [p for p in free if not p.pointer and (_is_whole(p) or _key(p.name) in ("n", "size"))]
    doubtful = [p.name for p in numbers if _key(p.name) in _DOUBTFUL]
    guessed = {p.name: _by_name(p, mode) for p in free if p.name not in doubtful}
    if lost := [by_name[key] for key, role in guessed.items() if role is None]:
        raise _unknown(name, lost, mode)
    guessed = _with_running(guessed, meanings, mode)
    for key, role in guessed.items():
        if role != "null" and (rival := next((k for k in meanings if meanings[k] == role), None)):
            raise InputError(
                f"Both {rival!r} and {key!r} of {name} could be {role}. Say what {key!r} is with "
                f"--bind {key}=OURS, and {rival!r} too if it is not {role}. {_choices(mode)}"
            )
        meanings[key] = str(role)
    _require(name, by_name, meanings, mode)
    found = list(itertools.islice(_sizes(doubtful, meanings), _MAX_READINGS + 1))
    if not 0 < len(found) <= _MAX_READINGS:
        raise _unknown(name, [by_name[key] for key in doubtful], mode)
    return [{key: each[key] for key in by_name} for each in found]


def in_place(meanings: Mapping[str, str], mode: str) -> str | None:
    """The role of the one array that is both the first input and the first result."""
    pair = {MODES[mode].inputs[0], MODES[mode].outputs[0]} & set(meanings.values())
    return pair.pop() if len(pair) == 1 and mode != "running" else None


def _key(name: str) -> str:
    return name.lower().replace("_", "")


def _is_whole(parameter: Parameter) -> bool:
    return parameter.dtype is not None and parameter.dtype.kind in "iu"


def _by_name(parameter: Parameter, mode: str) -> str | None:
    if not parameter.pointer:
        if _is_whole(parameter) or parameter.dtype not in FLOATS:
            return canonical(parameter.name, (*SIZES, *{"relu"} & set(_SETTINGS[mode])))
        return canonical(parameter.name, (*_SETTINGS[mode], *SIZES))
    if parameter.stream or _key(parameter.name) in ("stream", "custream", "cudastream"):
        return "null"
    # Whether a `std` includes eps is anyone's guess. `d_x` may be x on the device, or its gradient.
    roles = [role for role in ARRAYS[mode] if role != "std"]
    plain, stripped = (canonical(each, roles) for each in (parameter.name, undecorated(parameter.name)))
    return None if plain and stripped and plain != stripped else plain or stripped


def _with_running(guessed: dict[str, Any], stated: Meanings, mode: str) -> dict[str, Any]:
    """Beside a momentum that has nothing else to update, a plain `mean` is the running one."""
    roles = {*guessed.values(), *stated.values()}
    if roles & {"running_mean", "running_var"} or not (mode == "running" or "momentum" in roles):
        return guessed
    plain = {key for key in guessed if _key(undecorated(key)) in ("mean", "var", "variance")}
    return {key: f"running_{role}" if key in plain else role for key, role in guessed.items()}


def _stated(name: str, parameter: Parameter, ours: str, mode: str) -> str:
    roles = ARRAYS[mode] if parameter.pointer else (*SIZES, *_SETTINGS[mode])
    if role := canonical(ours, roles):
        return role
    if parameter.pointer and ours == "null":
        return ours
    zeros = ZEROS.fullmatch(ours)
    try:
        if bool(zeros) == parameter.pointer:
            value = evaluate(zeros[1] if zeros else ours, (3, 5, 2, 4))
            if isinstance(value, int) or (
                isinstance(value, float) and parameter.dtype in FLOATS and not zeros
            ):
                return ours
    except (SyntaxError, TypeError, ArithmeticError):
        pass
    raise InputError(f"Can't bind {name}'s parameter {parameter} to {ours!r}. {_choices(mode)}")


def _require(name: str, parameters: Mapping[str, Parameter], meanings: Meanings, mode: str) -> None:
    roles, first = set(meanings.values()), (MODES[mode].inputs[0], MODES[mode].outputs[0])
    if shared := in_place(meanings, mode):
        if any(parameters[key].const for key in meanings if meanings[key] == shared):
            raise InputError(
                f"{name} has no parameter for the result {first[1]}. Add one, or choose another mode."
            )
        roles |= set(first)
    for group in _NEEDED[mode]:
        if roles.isdisjoint(group.split()):
            raise InputError(
                f"{name} has no parameter for {' or '.join(group.split())}, which mode {mode!r} needs. "
                "Name it with --bind THEIRS=OURS, or choose another mode."
            )
    if "dscale" in roles and not {"x", "mean"} <= roles:
        raise InputError(f"{name} gives dscale, but has no parameters for x and mean. Name them with --bind.")


def _sizes(doubtful: Sequence[str], meanings: Meanings) -> Iterator[Meanings]:
    taken = set(meanings.values())

    def options(name: str) -> Sequence[str]:
        key, keys = _key(name), {*meanings, *doubtful}
        if "N" not in taken and (name == "N" or (name == "n" and ("c" in keys or "total" in taken))):
            return ("N",)  # as the documentation has it
        if key == "h" and "W" in taken:
            return ("H",)
        return [
            size for size in _DOUBTFUL[key] if size not in taken and (size != "inner" or "W" not in taken)
        ]

    for sizes in itertools.product(*map(options, doubtful)):
        if len(set(sizes)) == len(sizes):
            yield meanings | dict(zip(doubtful, sizes, strict=True))


def _unknown(name: str, parameters: Sequence[Parameter], mode: str) -> InputError:
    names = ", ".join(repr(p.name) for p in parameters)
    return InputError(
        f"Can't tell what to pass for the parameter{'s' * (len(parameters) > 1)} {names} of {name}. "
        f"Say it with --bind {parameters[0].name}=OURS, or choose another mode. {_choices(mode)}"
    )


def _choices(mode: str) -> str:
    return (
        f"In mode {mode!r}, an array can be {', '.join(ARRAYS[mode])}, null or zeros(LENGTH), and a number "
        f"{', '.join((*SIZES, *_SETTINGS[mode]))}, a constant, or arithmetic on the sizes."
    )
