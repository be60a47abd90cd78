"""`bnlab.recalibrate`: estimate the running statistics again, in a copy of a module or an ONNX model."""

from typing import Any

from bnlab.optional import is_module

__all__ = ["recalibrate"]


def recalibrate(model: Any, batches: Any, *, exact: bool = True, frozen: bool | None = None) -> Any:
    """A copy of a PyTorch module, or of an ONNX model as a ModelProto, with new running statistics.

    Each layer gets the mean and unbiased variance of its input over all the values of all `batches`, in eval
    mode (so with dropout off), where the layers before it already have their new statistics. The result does
    not depend on how the data are cut into batches. `batches` is read once, and kept; labels are dropped.

    With `exact=False` it keeps no batch and runs each once, with the statistics of the data so far in the
    earlier layers. `frozen` says whether a module's frozen layers change too; by default, only if it has
    no others.
    """
    if is_module(model):
        from bnlab.recalibration.modules import recalibrate_module

        return recalibrate_module(model, batches, exact, frozen)
    from bnlab.recalibration.files import recalibrate_file

    return recalibrate_file(model, batches, exact)
