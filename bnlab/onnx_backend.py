"""bnlab behind ONNX's standard back-end interface, so that `onnx.backend.test` can drive it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from bnlab.errors import InputError
from bnlab.graph.opset_changes import NEWEST_OPSET
from bnlab.model import Model, compile
from bnlab.runtime.backends import problem


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is one array, a sequence in the graph's order, or a dict by name."""
        if isinstance(inputs, Mapping):
            results = self.model(**{name: np.asarray(a) for name, a in inputs.items()})
        else:
            results = self.model(*map(np.asarray, inputs if isinstance(inputs, list | tuple) else [inputs]))
        outputs = results if isinstance(results, tuple) else (results,)
        return base.namedtupledict("Outputs", self.model.output_names)(*outputs)


class Backend(base.Backend):
    """The device "CPU" is the `cpu` back end and "CUDA" is `cuda`.

    Other keywords go to `bnlab.compile`: `backend="emulator"` runs the CUDA text on the device "CPU".
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.lower() in ("cpu", "cuda") and problem(device.lower()) is None

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        # ONNX's test runner passes its tolerances here too.
        options = {name: kwargs[name] for name in ("backend", "fuse", "plain", "poison") if name in kwargs}
        return Prepared(compile(model, **{"backend": device.lower(), **options}))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> Any:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        names = [name for name in node.input if name]
        if len(names) != len(inputs):
            raise InputError(f"The node takes {len(names)} inputs, but got {len(inputs)}. Pass one for each.")
        feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(
            "", kwargs.get("opset_version", min(onnx.defs.onnx_opset_version(), NEWEST_OPSET))
        )
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
