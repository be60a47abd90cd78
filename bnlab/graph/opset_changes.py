"""Refuse an operator that ONNX has redefined since bnlab was written, which bnlab might misread."""

import onnx

from bnlab.errors import ModelError
from bnlab.graph.validate import bodies

# Before raising this, read what the new opsets change in each operator that bnlab compiles, folds or bounds.
NEWEST_OPSET = 29


def check_definitions(model: onnx.ModelProto) -> None:
    """A later opset may pass, if the installed onnx shows that it changes none of the model's operators."""
    main = _opset(model, 1)
    changed: dict[str, int] = {}
    for root, opset in [(model.graph, main), *((f, _opset(f, main)) for f in model.functions)]:
        if opset <= NEWEST_OPSET:
            continue
        used = {
            node.op_type for body in bodies([root]) for node in body.node if node.domain in ("", "ai.onnx")
        }
        for op in sorted(
            op for op in used if onnx.defs.has(op, NEWEST_OPSET)
        ):  # bnlab interprets no newer operator
            if opset > onnx.defs.onnx_opset_version():
                raise ModelError(
                    f"The model uses opset {opset}, which is newer than bnlab and than onnx "
                    f"{onnx.__version__}, so {op} may no longer mean what they know. {_REMEDY}"
                )
            if (since := onnx.defs.get_schema(op, opset).since_version) > NEWEST_OPSET:
                changed[op] = since
    if changed:
        listed = ", ".join(f"{op} from opset {since}" for op, since in changed.items())
        raise ModelError(f"The model uses definitions that are newer than bnlab: {listed}. {_REMEDY}")


_REMEDY = f"Upgrade bnlab and onnx, or export the model at opset {NEWEST_OPSET} or lower."


def _opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    return max((each.version for each in owner.opset_import if each.domain == ""), default=default)
