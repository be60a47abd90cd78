"""Batch statistics across processes: one collective in the forward pass and one in the backward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bnlab.nn import operators
from bnlab.nn.compiled import track
from bnlab.nn.eager import Gradients, Settings, stored_statistics
from bnlab.nn.inputs import LayerError, one_value_error


def has_peers(group: Any) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings, group: Any
) -> Tensor:
    running, _, momentum, eps, _ = settings
    own_count = x.numel() // x.size(1)
    own_mean, own_var = operators.moments(x.detach())
    mean, var, count = _merge(own_mean, own_var, own_count, group)
    # Reading the count waits for the GPU, so only a process that can't rule out a total of 1 does it.
    if own_count <= 1 and _can_read(count) and count.item() == 1:
        raise one_value_error(x)
    y = BnlabSyncBatchNorm.apply(x, weight, bias, mean, var, count, eps, group)
    if running is not None:
        track(running, mean, var, count, momentum)
    return y


def _can_read(value: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (value.is_cuda and torch.cuda.is_current_stream_capturing()))


def _merge(mean: Tensor, var: Tensor, count: int, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Mean, variance and count of the whole batch: the same bits in every process.

    The variance is the mean of the parts' variances plus the variance of their means, so nothing cancels.
    """
    own = torch.stack([mean, var, torch.full_like(mean, count)])
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    means, variances, counts = torch.stack(parts, dim=1)
    total = counts[:, 0].sum()
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


class BnlabSyncBatchNorm(torch.autograd.Function):
    """Normalises by the whole batch's statistics; backward sends the gradient through them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        var: Tensor,
        count: Tensor,
        eps: float,
        group: Any,
    ) -> Tensor:
        ctx.group = group
        ctx.save_for_backward(x, weight, *stored_statistics(mean, var, eps), count)
        return operators.batch_norm(x, weight, bias, None, eps, None, mean, var)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise LayerError(
                "SyncBatchNorm has no second derivative across processes. "
                "Drop create_graph=True, or use BatchNorm1d, 2d or 3d, which have one."
            )
        x, weight, mean, inv_std, count = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        dscale, dbias = operators.gradient_sums(x, dy, mean, inv_std)
        dx = None
        if for_x:
            sums = torch.stack([dscale, dbias])
            dist.all_reduce(sums, group=ctx.group)
            dx = operators.input_gradient(x, dy, weight, mean, inv_std, sums / count.clamp(min=1))
        # The parameters' gradients stay this process's own: DistributedDataParallel reduces them.
        return dx, dscale if for_weight else None, dbias if for_bias else None, None, None, None, None, None
