"""Loads ONNX: a path or a ModelProto becomes a checked, sorted, private graph."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from bnlab.errors import InputError, ModelError
from bnlab.graph import files, validate
from bnlab.graph.nodes import every_node
from bnlab.graph.opset_changes import check_definitions

Source = str | os.PathLike[str] | onnx.ModelProto
MENTIONS = "mentions"  # in a model's `meta`: the names that its other parts rely on, each with the part


def load(source: Source) -> ir.Model:
    """Read and check a model. The result shares nothing with `source` and needs no side file.

    An initializer that is also listed as an input is a constant, and leaves the list of inputs. A standard
    node's `version` is the opset that it is read in.
    """
    proto, is_sorted = _checked(source)
    mentions = _mentions(proto)
    _normalise(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise malformed(error) from error
    if not is_sorted:
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()
    for node, _, opset in every_node(model):
        node.version = None if node.domain else opset
    model.meta[MENTIONS] = mentions
    return model


def load_proto(source: Source) -> onnx.ModelProto:
    """A checked, private copy of all that the file holds, with its side files inside."""
    return _checked(source)[0]


def _checked(source: Source) -> tuple[onnx.ModelProto, bool]:
    proto, path = _private_copy(source)
    if not proto.HasField("graph") or not proto.graph.output:
        raise ModelError("The model is empty: it has no graph with an output. Export it again.")
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        for opset in imports:
            if opset.domain == "ai.onnx":
                opset.domain = ""
    opsets = {opset.domain: opset.version for opset in proto.opset_import}
    uses_standard = any(node.domain in ("", "ai.onnx") for node in proto.graph.node)
    if not opsets or not 0 < opsets.get("", int(not uses_standard)) < 2**31:
        raise ModelError(
            "The model names no valid opset, so it may be truncated. Export or download it again."
        )

    tensors = list(validate.tensors(proto))
    validate.check_tensors(tensors)
    is_sorted = validate.check_wiring(proto, opsets)
    check_definitions(proto)
    files.read_side_files([t for t in tensors if t.data_location == onnx.TensorProto.EXTERNAL], path)
    return proto, is_sorted


def _mentions(proto: onnx.ModelProto) -> dict[str, str]:
    found: dict[str, str] = {}
    for body in validate.bodies([proto.graph, *proto.functions]):
        for note in getattr(body, "quantization_annotation", ()):
            names = [note.tensor_name, *(entry.value for entry in note.quant_parameter_tensor_names)]
            found |= dict.fromkeys(names, "quantization_annotation")
        for device in (device for node in body.node for device in node.device_configurations):
            found |= {spec.tensor_name: "device_configurations" for spec in device.sharding_spec}
    for step in proto.training_info:
        names = [
            n for pair in (*step.initialization_binding, *step.update_binding) for n in (pair.key, pair.value)
        ]
        for body in validate.bodies([step.initialization, step.algorithm]):
            assert isinstance(body, onnx.GraphProto)
            names += [name for node in body.node for name in (*node.input, *node.output)]
            names += [
                value.name for values in (body.input, body.output, body.initializer) for value in values
            ]
        found |= dict.fromkeys(filter(None, names), "training_info")
    return found


def malformed(error: BaseException) -> ModelError:
    """onnx-ir wraps the root cause in another exception for each level of the model."""
    while error.__cause__:
        error = error.__cause__
    return ModelError(f"The model is malformed: {error}. Export it again.")


def opset_of(model: ir.Model) -> int:
    """The version of the standard operator set."""
    return model.opset_imports.get("", onnx.defs.onnx_opset_version())


def inline_functions(model: ir.Model) -> None:
    """Replace each call of a local function by its body, in place."""
    if model.functions:
        from onnx_ir.passes.common import InlinePass

        try:
            InlinePass()(model)
        except (ValueError, RuntimeError, ir.passes.PreconditionError) as error:
            raise ModelError(
                f"Can't inline the model's functions: {error}. Export it without them."
            ) from error


def unpack_tensors(graph: ir.Graph) -> None:
    """Keep stored tensors as arrays. In the proto, each read copies one, and each keeps all alive."""

    def unpacked(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_text = tensor.dtype == ir.DataType.STRING
        return tensor if is_text else ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)

    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = unpacked(value.const_value)
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, unpacked(attribute.value))


def files_of(path: Path) -> set[Path]:
    """A model's file and its side files."""
    external = [t for t in validate.tensors(files.read(path)) if t.data_location == onnx.TensorProto.EXTERNAL]
    return {path, *(path.parent / files.side_file(tensor) for tensor in external)}


def _private_copy(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto, None
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Expected the path of an ONNX file or an onnx.ModelProto, not a {type(source).__name__}. "
            "Export a PyTorch module with bnlab.export first."
        )
    return files.read(Path(source)), Path(source)


def _normalise(proto: onnx.ModelProto) -> None:
    """Remove the variations between exporters that no later pass should have to know."""
    room = files.MAX_BYTES
    for graph in validate.bodies([proto.graph, *proto.functions]):
        if not isinstance(graph, onnx.GraphProto):
            continue
        for value in (*graph.input, *graph.output, *graph.value_info):
            dims = value.type.tensor_type.shape.dim
            for dim in dims:
                if dim.dim_value == -1:  # how Paddle and others write a dynamic size
                    dim.ClearField("dim_value")
            validate.check_shape((dim.dim_value for dim in dims), f"Value {value.name!r}")
        for sparse in graph.sparse_initializer:
            graph.initializer.append(_dense(sparse, room))
            room -= files.byte_size(graph.initializer[-1])
        del graph.sparse_initializer[:]
    stored = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in stored]
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, 4)  # before 4, every initializer had to be an input


def _dense(sparse: onnx.SparseTensorProto, room: int) -> onnx.TensorProto:
    values, indices = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
    what = f"Sparse tensor {sparse.values.name!r}"
    validate.check_shape(sparse.dims, what, room // values.itemsize)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    try:
        (dense.reshape(-1) if indices.ndim == 1 else dense)[tuple(np.atleast_2d(indices.T))] = values
    except (IndexError, ValueError) as error:
        raise ModelError(f"{what} is malformed: {error}. Export the model again.") from error
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
