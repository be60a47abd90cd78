"""Small ONNX models for the tests of the loader, fold, bounds and audit."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bnlab import peers

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


class Net:
    """Adds nodes one after another. Arrays among a node's inputs become initializers."""

    def __init__(self, shape, dtype=np.float32, opset=15, seed=0, prefix=""):
        self.shape, self.dtype, self.opset, self.prefix = shape, np.dtype(dtype), opset, prefix
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.last = [], [], "x"

    def constant(self, array):
        if isinstance(array, str):
            return array
        if not (isinstance(array, np.ndarray) and array.dtype in (np.int64, np.bool_, np.float32)):
            array = np.asarray(array, self.dtype)
        self.initializers.append(numpy_helper.from_array(array, f"{self.prefix}c{len(self.initializers)}"))
        return self.initializers[-1].name

    def add(self, op, *inputs, x=None, extra=(), name=None, **attrs):
        name = name or f"{self.prefix}{op}{len(self.nodes)}"
        names = [x or self.last, *map(self.constant, inputs)]
        self.nodes.append(helper.make_node(op, names, [f"{name}.out", *extra], name, **attrs))
        self.last = f"{name}.out"
        return self

    def bn(self, channels, scale=1, bias=0, mean=0, var=1, **attrs):
        if self.opset < 7:
            attrs.setdefault("is_test", 1)
        parameters = [
            p if isinstance(p, str) else np.broadcast_to(p, channels) * 1.0 for p in (scale, bias, mean, var)
        ]
        return self.add("BatchNormalization", *parameters, **attrs)

    def random_bn(self, channels, **attrs):
        return self.bn(channels, *self.normal(3, channels), self.rng.uniform(0.3, 3, channels), **attrs)

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def sample(self):
        return self.normal(*(n if isinstance(n, int) else 3 for n in self.shape)).astype(self.dtype)

    def value(self, name, shape=None):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)

    def branch(self):
        return helper.make_graph(
            self.nodes, f"{self.prefix}branch", [], [self.value(self.last)], self.initializers
        )

    def model(self, *outputs, functions=(), domains=()):
        outputs = [self.value(name) for name in outputs or [self.last]]
        graph = helper.make_graph(
            self.nodes, "net", [self.value("x", self.shape)], outputs, self.initializers
        )
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(domain, 1) for domain in domains),
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)
        declared = onnx.shape_inference.infer_shapes(model).graph.output  # ONNX's checker wants their shapes
        del model.graph.output[:]
        model.graph.output.extend(declared)
        return model


def run(model, x, name="x"):
    return peers.session("onnxruntime", model, threads=1, optimize=False)({name: x})


def count(model, op="BatchNormalization"):
    return sum(node.op_type == op for node in model.graph.node)


def with_function(*variances, eps=0.25):
    """A function that is one BN, with eps from its caller; it is called once for each variance."""
    body = helper.make_node("BatchNormalization", list("xsbmv"), ["y"], "inner")
    body.attribute.append(
        onnx.AttributeProto(name="epsilon", ref_attr_name="e", type=onnx.AttributeProto.FLOAT)
    )
    function = helper.make_function(
        "local", "Norm", "xsbmv", ["y"], [body], [helper.make_opsetid("", 15)], ["e"]
    )
    net = Net((4, 2))
    for var in variances:
        net.add("Norm", [1, 1], [0, 0], [0, 0], var, domain="local", e=eps)
    return net.model(functions=[function], domains=["local"])
