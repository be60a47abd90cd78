"""A wrong layer as a test in the layout of ONNX's own: a model, its inputs and the right output."""

import numpy as np
import onnx

from bnlab.peers.any_engine import declare
from bnlab.verify.models.diff.pair import Pair
from bnlab.verify.models.diff.steps import MOVES, model_of


def files_of(pair: Pair) -> dict[str, bytes] | None:
    """The suspect's nodes, or else the reference's, with the other side's result. None if neither has any."""
    expected = pair.layout.to_suspect(pair.reference.y), pair.actual
    for part, right in zip((pair.suspect, pair.reference), expected, strict=True):
        steps = list(part.steps)
        while len(steps) > 1 and steps[0].op in MOVES:
            del steps[0]
        if not steps or not all(step.nodes for step in steps):
            continue
        made = {name for step in steps for name in step.outputs}
        inputs = {name: part.values[name] for step in steps for name in step.inputs if name not in made}
        if not all(isinstance(x, np.ndarray) for x in inputs.values()):
            continue
        model = model_of([node for step in steps for node in step.nodes], [])
        model.graph.input.extend(declare(name, x) for name, x in inputs.items())
        model.graph.output.append(declare(part.output, part.y))
        for dim, size in zip(model.graph.output[0].type.tensor_type.shape.dim, right.shape, strict=False):
            if dim.dim_value != size:  # the fault is in the shape, so the model must allow the right one too
                dim.Clear()
        tensors = {f"input_{index}": item for index, item in enumerate(inputs.items())}
        tensors["output_0"] = part.output, right.astype(part.y.dtype)
        return {"model.onnx": model.SerializeToString()} | {
            f"test_data_set_0/{file}.pb": onnx.numpy_helper.from_array(array, name).SerializeToString()
            for file, (name, array) in tensors.items()
        }
    return None
