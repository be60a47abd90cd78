"""Why a layer is wrong. A cause is named only if making that change to one side gives the other's values."""

from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any

import numpy as np
import onnx

from bnlab.dtypes import FLOAT16, Array
from bnlab.verify.comparing.compare import describe
from bnlab.verify.comparing.difference import measure
from bnlab.verify.models.diff import norm_causes
from bnlab.verify.models.diff.pair import Pair, Part
from bnlab.verify.models.diff.steps import HEAVY, MOVES, POOLS, WEIGHTED, Node, Step, is_float
from bnlab.verify.models.diff.trial import Cause, Causes, Trial
from bnlab.verify.tolerance import for_models

_COLOURS = 4  # an input with more channels is no picture
_PADDING = ("pads", "auto_pad")
_ONES = ("strides", "dilations")
_ACTIVATIONS = {"Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu"}
_ACTIVATIONS |= {"LogSoftmax", "Sigmoid", "Softmax", "Softplus", "Swish", "Tanh"}
_PREPARE = "Give both sides the same preprocessing."


def cause_of(pair: Pair) -> Cause:
    """The narrowest experiments come first, and each is tried on both sides before the next."""
    trials = Trial(pair, pair.reference, pair.suspect), Trial(pair, pair.suspect, pair.reference)
    experiments: list[Callable[[Trial], Causes]] = [
        _overflow,
        _padding_step,
        _attributes,
        _input_scale_or_order,
        _rearranged_weight,
        _missing_bias,
        norm_causes.known,
        norm_causes.parameters,
        _input_normalisation,
        _missing_step,
        _constants,
        _other_operator,
        norm_causes.searched,
        norm_causes.fitted,
    ]
    found = (cause for experiment in experiments for trial in trials for cause in experiment(trial))
    return next(found, None) or _unknown(trials[0])


def _overflow(trial: Trial) -> Causes:
    if trial.target.dtype == FLOAT16 and np.isfinite(y := trial.mine.y).all():
        inside = (v for v in trial.mine.values.values() if is_float(v) and v.shape == y.shape)
        over = np.logical_or.reduce([np.isinf(v.astype(FLOAT16)) for v in inside])
        if over.any() and y.shape == trial.target.shape and np.array_equal(over, ~np.isfinite(trial.target)):
            text = f"the values overflow float16 in {trial.them}"
            yield Cause("overflow", text, remedy="Run this part of the model in a wider type.")


def _padding_step(trial: Trial) -> Causes:
    """One side pads in a step of its own. My window then gets what theirs got, with their padding."""
    for mine, theirs in trial.twins():
        if mine.op in HEAVY and mine.node and theirs.node and (trial.mine.find("Pad") or trial.theirs.find("Pad")):
            padded = trial.theirs.values[theirs.inputs[0]].astype(trial.mine.values[mine.inputs[0]].dtype)
            step = mine.changed({name: theirs.node.attributes.get(name) for name in _PADDING})
            feeds = {mine.inputs[0]: padded}
            if trial.reproduces(trial.result({mine: mine.replaced(lambda _, s=step, f=feeds: s(f)[s.outputs[0]])})):
                how = (f"{_padding(part, window)} in {part.side.label}" for part, window in ((trial.mine, mine), (trial.theirs, theirs)))
                yield Cause("padding", f"the padding differs: {', and '.join(how)}", (mine, theirs))


def _padding(part: Part, window: Step) -> str:
    if (pad := part.find("Pad")) is None:
        settings = _settings(window.nodes[0])
        return _shown(settings.get("auto_pad") or settings.get("pads"))
    if pad.node is None:
        return "a Pad step"
    amounts = pad.node.attributes.get("pads", pad.node.parameters.get(1))
    return f"a Pad of {_shown(amounts)} in {_shown(pad.node.attributes.get('mode', b'constant'))} mode"


def _attributes(trial: Trial) -> Causes:
    for mine, theirs in trial.twins():
        if not (mine.node and theirs.node) or mine.norm:
            continue
        old, new = _settings(mine.node), _settings(theirs.node)
        differing = {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
        if changes := trial.needed(mine, differing):
            facts = "; ".join(
                f"{name} is {_shown(old.get(name))} in {trial.me} and {_shown(value)} in {trial.them}"
                for name, value in changes.items()
            )
            if changes.keys() <= set(_PADDING):
                yield Cause("padding", f"the padding differs: {facts}", (mine, theirs))
            elif mine.op in POOLS:
                yield Cause("pooling", f"the pooling rule differs: {facts}", (mine, theirs))
            elif "transB" in changes:
                yield Cause("transposed_weight", f"the weight is transposed: {facts}", (mine, theirs))
            else:
                yield Cause("eps" if "epsilon" in changes else "attribute", facts, (mine, theirs))


def _settings(node: Node) -> dict[str, Any]:
    """The attributes, with the defaults of those left out."""
    opset = next((each.version for each in node.shell.opset_import if each.domain == node.proto.domain), 1)
    settings = {}
    if onnx.defs.has(node.proto.op_type, opset, node.proto.domain):
        schema = onnx.defs.get_schema(node.proto.op_type, opset, node.proto.domain)
        defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in defaults}
    settings |= node.attributes
    unset = [name for name in _ONES if set(settings.get(name, ())) == {1}]
    unset += ["pads"] * (not any(settings.get("pads", ()))) + ["auto_pad"] * (settings.get("auto_pad") == b"NOTSET")
    unset += ["kernel_shape"] * (node.proto.op_type in WEIGHTED)  # the weight's shape says it too
    return {name: value for name, value in settings.items() if name not in unset}


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.astype(float if is_float(value) else int).tolist()
    if isinstance(value, list):
        return f"({', '.join(map(_shown, value))})"
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "not set" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _model_inputs(trial: Trial) -> Iterator[tuple[str, Array, int | None]]:
    """The model's own inputs that the layer reads, each with the axis of its colours."""
    for name, x in trial.mine.inputs.items():
        if name in trial.mine.side.feeds and is_float(x) and trial.mine.steps:
            axes = [axis for axis in (1, -1) if x.ndim > 2 and x.shape[axis] <= _COLOURS]
            yield name, x, next(iter(axes), None)


def _input_scale_or_order(trial: Trial) -> Causes:
    for name, x, axis in _model_inputs(trial):
        for order in list(permutations(range(x.shape[axis])))[:0:-1] if axis else ():
            if trial.reproduces(trial.result(inputs={name: x.take(order, axis)})):
                hint = " (RGB against BGR)" * (order == (2, 1, 0))
                text = f"the input's channel order differs: {trial.them} takes the channels as {order}{hint}"
                yield Cause("input_order", text, remedy=_PREPARE)
        if (fit := _fit_input(trial, name, x, [x])) is not None:
            factor = f"{fit[0]:.4g}" if abs(fit[0]) > 0.1 or not fit[0] else f"1/{1 / fit[0]:.4g}"
            text = f"the input's scale differs: {trial.them} takes it multiplied by {factor}"
            yield Cause("input_scale", text, remedy=_PREPARE)


def _input_normalisation(trial: Trial) -> Causes:
    for name, x, axis in _model_inputs(trial):
        if axis is None or not trial.mine.heavy and (trial.mine.find("BatchNormalization") or trial.theirs.find("BatchNormalization")):
            continue
        shape = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]
        masks = [np.broadcast_to(row.reshape(shape), x.shape) for row in np.eye(x.shape[axis], dtype=x.dtype)]
        if (fit := _fit_input(trial, name, x, [*(x * mask for mask in masks), *masks])) is not None:
            factors, shifts = (_shown(np.round(half, 4) + 0) for half in np.split(fit, 2))
            text = (
                f"the input's scale differs (its normalisation): {trial.them} takes the channels multiplied "
                f"by {factors}, plus {shifts}"
            )
            yield Cause("input_scale", text, remedy=_PREPARE)


def _fit_input(trial: Trial, name: str, x: Array, terms: list[Array]) -> Array | None:
    """The weights of a sum of terms that, as my input, reproduces their values. A first layer is affine."""
    stride = 1 + trial.target.size // 50_021
    results = [trial.result(inputs={name: np.ascontiguousarray(term)}) for term in (np.zeros_like(x), *terms)]
    if any(y is None or y.shape != trial.target.shape for y in results):
        return None
    base, *columns, target = (np.ravel(y)[::stride].astype(np.float64) for y in (*results, trial.target))  # type: ignore[arg-type]
    matrix = (np.array(columns) - base).T
    if not (np.isfinite(matrix).all() and np.isfinite(target).all()):
        return None
    fit = np.linalg.lstsq(matrix, target - base)[0]
    fitted = sum(weight * term.astype(np.float64) for weight, term in zip(fit, terms, strict=True))
    return fit if trial.reproduces(trial.result(inputs={name: np.asarray(fitted, x.dtype)})) else None


def _rearranged_weight(trial: Trial) -> Causes:
    mine, theirs = trial.mine.find(*WEIGHTED), trial.theirs.find(*WEIGHTED)
    if not (mine and mine.node and (weight := mine.node.parameters.get(1)) is not None):
        return
    other = theirs.node.parameters.get(1) if theirs and theirs.node else None
    for kind, words, moved in _arrangements(weight):
        # Their weight shows which arrangements are worth a run, even with a BatchNorm folded into it.
        if weight.ndim > 2 and other is not None and not _proportional(moved, other):
            continue
        if not np.array_equal(moved, weight) and trial.works(mine, {1: np.ascontiguousarray(moved)}):
            yield Cause(kind, f"in {trial.them}, {words}", (mine, theirs))


def _arrangements(weight: Array) -> Iterator[tuple[str, str, Array]]:
    axes = tuple(range(weight.ndim))
    if len(axes) > 2:
        yield "flipped_weight", "the weight is flipped in space, as by a true convolution", np.flip(weight, axes[2:])
    for axis in axes:
        words = f"the weight is flipped along axis {axis}"
        if axis == 1 and len(axes) > 2:
            words += ", which reverses the input's channel order"
        yield "flipped_weight", words, np.flip(weight, axis)
    orders = sorted(permutations(axes), key=lambda order: sum(np.not_equal(order, axes)))[1:]
    for order in orders:
        moved = weight.transpose(order)
        words = f"the weight is transposed: its axes are in the order {order}"
        if moved.shape == weight.shape:
            yield "transposed_weight", words, moved
    for order in orders:
        shape = tuple(weight.shape[axis] for axis in order)
        if shape != weight.shape:
            words = f"the weight is transposed, by {order}, and then reshaped to its old shape"
            yield "transposed_weight", words, weight.transpose(order).reshape(weight.shape)


def _proportional(a: Array, b: Array) -> bool:
    """Whether the first filters of a and b are alike, but for a factor in each of their first two axes."""
    if a.shape != b.shape:
        return False
    rows = [w[:32].astype(np.float64).reshape(-1, w[0].size) for w in (a, b)]
    if a[0, 0].size > 1:
        rows = [row.reshape(-1, a[0, 0].size) for row in rows]
    sizes = np.linalg.norm(rows[0], axis=1) * np.linalg.norm(rows[1], axis=1)
    return bool(np.abs(np.vecdot(*rows)).sum() >= 0.9 * sizes.sum())


def _missing_bias(trial: Trial) -> Causes:
    mine = trial.mine.find(*WEIGHTED)
    if mine and mine.node and (bias := mine.node.parameters.get(2)) is not None:
        if trial.works(mine, {2: np.zeros_like(bias)}):
            folded = trial.mine.find("BatchNormalization") and not trial.theirs.find("BatchNormalization")
            text = f"the fold forgot the bias of the {mine.op}" if folded else "the bias is missing"
            yield Cause("bias", f"in {trial.them}, {text}", (mine, trial.theirs.find(*WEIGHTED)))


def _missing_step(trial: Trial) -> Causes:
    for step in trial.mine.steps:
        if step.op in MOVES - {"Dropout"} or step.op in WEIGHTED:
            continue
        if not trial.reproduces(trial.result({step: step.replaced(np.asarray)})):
            continue
        if step.op == "Dropout":
            text = f"{trial.me} is in training mode, and its Dropout drops values"
            yield Cause("mode", text, (step,), norm_causes.EVAL[trial.mine.side.kind])
        elif len(step.inputs) > 1:
            yield Cause("missing_step", f"{trial.them} lacks the second input of {trial.me}'s {step.op}", (step,))
        else:
            # The other side has no such step, so there the layer is the one that it would follow.
            text = f"{trial.me} has a {step.op} ({step.name!r}) that {trial.them} lacks"
            yield Cause("missing_step", text, (step, _preceding(trial, step)))


def _preceding(trial: Trial, step: Step) -> Step | None:
    """Their step that one of mine would follow, if mine reads a paired value."""
    source = trial.mine.partners.get(step.inputs[0])
    names = (name for name, number in trial.theirs.partners.items() if number == source)
    return next((each for name in names for each in trial.theirs.side.steps if name in each.outputs), None)


def _constants(trial: Trial) -> Causes:
    for mine, theirs in trial.twins():
        if not (mine.node and theirs.node) or mine.norm:
            continue
        old, new = mine.node.parameters, theirs.node.parameters
        differing = {
            index: new[index].astype(old[index].dtype)
            for index in old.keys() & new.keys()
            if not np.array_equal(old[index], new[index])
        }
        if changes := trial.needed(mine, differing):
            roles = {1: "weight", 2: "bias"} if mine.op in WEIGHTED else {}
            facts = (
                f"the {roles.get(i, f'constant input {i} of the {mine.op}')} {_gap(trial, old[i], new[i])}"
                for i in changes
            )
            yield Cause("padding" if mine.op == "Pad" else "weights", "; ".join(facts), (mine, theirs))


def _gap(trial: Trial, old: Array, new: Array) -> str:
    if max(old.size, new.size) <= 2 * _COLOURS:
        return f"is {_shown(old)} in {trial.me} and {_shown(new)} in {trial.them}"
    if old.shape != new.shape:
        return f"has shape {old.shape} in {trial.me} and {new.shape} in {trial.them}"
    gaps = np.abs(old.astype(np.float64) - new.astype(np.float64))
    return f"differs, by up to {gaps.max():.3g}, at {[int(i) for i in np.unravel_index(gaps.argmax(), gaps.shape)]}"


def _other_operator(trial: Trial) -> Causes:
    """Each side is one step on the same input, so each step alone gives its side's values."""
    if len(trial.mine.work) == len(trial.theirs.work) == 1:
        (mine,), (theirs,) = trial.mine.work, trial.theirs.work
        text = f"{trial.me} has {mine.op} where {trial.them} has {theirs.op}"
        if {mine.op, theirs.op} <= POOLS and ("Max" in mine.op) != ("Max" in theirs.op):
            yield Cause("pooling", f"the pooling rule differs: {text}", (mine, theirs))
        elif mine.op != theirs.op and {mine.op, theirs.op} <= _ACTIVATIONS:
            yield Cause("activation", f"the activation differs: {text}", (mine, theirs))


def _unknown(trial: Trial) -> Cause:
    pair = trial.pair
    expected, allowed = pair.reference.y, for_models.ELEMENT_FACTOR * pair.allowed
    allowed = allowed.reshape(-1, *[1] * (expected.ndim - 2)) if expected.ndim > 1 else allowed[0]
    difference = measure(f"the result in {trial.them}", pair.actual, expected, allowed)
    words = describe(difference, pair.actual, expected, allowed) or [f"the result in {trial.them} is a little off"]
    ops = [", ".join(step.op for step in part.work) or "nothing" for part in (trial.mine, trial.theirs)]
    steps = f" ({trial.me} computes {ops[0]}; {trial.them} computes {ops[1]})" * (ops[0] != ops[1])
    return Cause("unknown", f"{words[0]}{steps}. bnlab can't tell why", remedy="Save the layer, and look into it.")
