"""Misplaced brackets: the usual spellings of each step, grouped in every other way."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from bnlab.verify.diagnosis.faults.slips import words
from bnlab.verify.diagnosis.formula import Fault, Formula

# hook: right spellings of its value
_FORWARD = {
    "std": ["(var + eps) ** 0.5", "(var + eps) ** (1 / 2)"],
    "inv_std": [
        "1 / sqrt(var + eps)",
        "(var + eps) ** -0.5",
        "(var + eps) ** (-1 / 2)",
        "1 / (var + eps) ** 0.5",
    ],
    "y": [
        "(x - mean) / sqrt(var + eps) * scale + bias",
        "scale * (x - mean) / sqrt(var + eps) + bias",
        "(x - mean) * inv_std * scale + bias",
        "scale * (x - mean) * inv_std + bias",
        "scale * inv_std * (x - mean) + bias",
        "(x - mean) * scale / sqrt(var + eps) + bias",
        "(x - mean) * rsqrt(var + eps) * scale + bias",
        "scale * (x - mean) / (var + eps) ** 0.5 + bias",
        "(x - mean) / (var + eps) ** 0.5 * scale + bias",
        "x * slope + bias - mean * slope",
    ],
}
_AVERAGE = ["sum / (N * HW)"]
_MOMENTS = {
    "mean, var": _AVERAGE,
    "mean": _AVERAGE,
    "var": [*_AVERAGE, "sum / (n - 1)", "sum / n * n / (n - 1)", "sum / (N * HW - 1)"],
    "squares": ["(x - mean) ** 2", "(x - mean) * (x - mean)"],
}
_X_HAT = {"x_hat": ["(x - mean) * inv_std"], "dscale": ["(sum_dy_x - mean * dbias) * inv_std"]}
_DX = [
    "scale * inv_std * (dy - dbias / n - x_hat * dscale / n)",
    "(dy - dbias / n - x_hat * dscale / n) * scale * inv_std",
    "scale * inv_std * (dy - (dbias + x_hat * dscale) / n)",
    "(dy - (dbias + x_hat * dscale) / n) * scale * inv_std",
    "scale * inv_std / n * (n * dy - dbias - x_hat * dscale)",
]
_UPDATES = [
    "(1 - momentum) * old + momentum * batch",
    "old * (1 - momentum) + batch * momentum",
    "momentum * old + (1 - momentum) * batch",
    "old * momentum + batch * (1 - momentum)",
    "old + momentum * (batch - old)",
    "old - (1 - momentum) * (old - batch)",
]
_UNBIASED = "(1 - momentum) * old + momentum * biased_var * n / (n - 1)"
_SPELLINGS = {
    "inference": _FORWARD,
    "train": _FORWARD | _MOMENTS,
    "backward": _X_HAT | {"dx": _DX, "mean term, variance term": _AVERAGE},
    "backward_eval": _X_HAT,
    "running": {"new_mean, new_var": _UPDATES, "new_mean": _UPDATES, "new_var": [_UNBIASED, *_UPDATES]}
    | _MOMENTS,
}
_STEPS = {"mean, var": "each of the mean and the variance", "squares": "each term of the variance"}
_NAMES: dict[str, Callable[[Formula], Any]] = {
    "n": lambda f: np.float64(f.n),
    "N": lambda f: np.float64(f.N),
    "HW": lambda f: np.float64(f.inner),
    "slope": lambda f: f["scale"] * f["inv_std"],
    "biased_var": lambda f: f.batch_var(f["x"]),
    "dbias": lambda f: f["sum(dy)"],
    "dscale": lambda f: f["sum(dy * x_hat)"],
    "sum_dy_x": lambda f: f.batch_mean(f["dy"] * f["x"]) * f.n,
}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_BINDING = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1, ast.Div: 1, ast.Pow: 2}
_ROOTS: dict[str, Callable[[Any], Any]] = {"sqrt": np.sqrt, "rsqrt": lambda v: 1 / np.sqrt(v)}


@cache
def misplaced(mode: str, dropped: bool | None = None) -> tuple[Fault, ...]:
    """Regroupings that drop brackets, or the rest, or all. Duplicates keep the commonest spelling."""
    if dropped is None:
        return misplaced(mode, True) + misplaced(mode, False)
    return tuple(fault for fault, lacks in _all(mode) if lacks == dropped)


@cache
def _all(mode: str) -> list[tuple[Fault, bool]]:
    found = []
    for hooks, spellings in _SPELLINGS[mode].items():
        rights = [ast.parse(spelling, mode="eval").body for spelling in spellings]
        seen = {_fingerprint(right) for right in rights}
        wrongs = [(wrong, right) for right in rights for wrong in _likeliest_first(right)]
        for wrong, right in sorted(wrongs, key=lambda pair: _brackets(pair[0]) >= _brackets(pair[1])):
            if (mark := _fingerprint(wrong)) not in seen:
                seen.add(mark)
                step = _STEPS.get(hooks) or words(hooks)
                text = f"brackets are misplaced: {step} is {ast.unparse(wrong)}, not {ast.unparse(right)}"
                changes = {hook: _change(wrong, hook) for hook in hooks.split(", ")}
                found.append((Fault(text, changes), _brackets(wrong) < _brackets(right)))
    return found


def _change(tree: ast.expr, hook: str) -> Callable[[Any, Formula], Any]:
    statistic = hook.removeprefix("new_")
    names = _NAMES | {"old": lambda f: f[f"running_{statistic}"], "batch": lambda f: f[statistic]}

    def change(right: Any, f: Formula) -> Any:
        def get(name: str) -> Any:
            if name == "sum":
                return right * f.values.get(f"{hook} count", f.n)
            return names[name](f) if name in names else f[name]

        return _value(tree, get)

    return change


def _brackets(tree: ast.expr) -> int:
    """How many pairs it takes to write."""
    if not isinstance(tree, ast.BinOp):
        return 1 + _brackets(tree.args[0]) if isinstance(tree, ast.Call) else 0
    own, left, right = (
        _BINDING[type(n.op)] if isinstance(n, ast.BinOp) else 3 for n in (tree, tree.left, tree.right)
    )
    return (left < own) + (right <= own) + _brackets(tree.left) + _brackets(tree.right)


def _value(node: Any, get: Callable[[str], Any]) -> Any:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, get), _value(node.right, get))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return _ROOTS[node.func.id](_value(node.args[0], get))
    return get(node.id) if isinstance(node, ast.Name) else np.float64(ast.literal_eval(node))


def _fingerprint(tree: ast.expr) -> str:
    """The value at one arbitrary point."""

    def get(name: str) -> float:
        if name in ("inv_std", "slope"):
            return (get("scale") if name == "slope" else 1) / np.sqrt(get("var") + get("eps"))
        return np.float64(1.5 + int.from_bytes(name.encode()) * 7919 % 1009 / 700)

    with np.errstate(all="ignore"):
        return f"{_value(tree, get):.9g}"


def _likeliest_first(right: ast.expr) -> list[ast.expr]:
    """Those with fewer brackets, then those that begin as the right one does."""
    text = ast.unparse(right)
    return sorted(
        _regroupings(right), key=lambda t: (_brackets(t), list(map(operator.ne, text, ast.unparse(t))))
    )


def _regroupings(right: ast.expr) -> Iterator[ast.expr]:
    """Every tree over the same operands and operators, in their order. A root may close anywhere."""
    operands: list[ast.expr] = []
    operators: list[ast.operator] = []
    roots: dict[int, ast.expr] = {}

    def flatten(node: ast.expr) -> None:
        if isinstance(node, ast.BinOp):
            flatten(node.left)
            operators.append(node.op)
            flatten(node.right)
        elif isinstance(node, ast.Call):
            roots[len(operands)] = node.func
            flatten(node.args[0])
        else:
            operands.append(node)

    def trees(first: int, last: int, open_roots: Mapping[int, ast.expr]) -> Iterator[ast.expr]:
        if first in open_roots:
            yield from (ast.Call(open_roots[first], [inside], []) for inside in trees(first, last, {}))
        elif first == last:
            yield operands[first]
        for split in range(first, last):
            for left in trees(first, split, open_roots):
                for rest in trees(split + 1, last, open_roots):
                    yield ast.BinOp(left, operators[split], rest)

    flatten(right)
    # People drop a pair of brackets, or move one. They seldom add any.
    most = _brackets(right) + 1
    return (tree for tree in trees(0, len(operands) - 1, roots) if _brackets(tree) <= most and _is_sane(tree))


def _is_sane(tree: ast.expr) -> bool:
    """No array is an exponent."""
    powers = (
        node.right for node in ast.walk(tree) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
    )
    return not any(isinstance(node, ast.Name) for power in powers for node in ast.walk(power))
