"""PyTorch's BatchNorm layers on bnlab's kernels. `convert` swaps them into a model."""

from bnlab.optional import require

require("torch", "bnlab.nn")

from bnlab.nn.conversion import convert  # noqa: E402
from bnlab.nn.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormAct2d, SyncBatchNorm  # noqa: E402

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "BatchNormAct2d", "SyncBatchNorm", "convert"]
