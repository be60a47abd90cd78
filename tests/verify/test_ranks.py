"""A function is judged on the ranks that it takes, and no fault gets through that way."""

import math

import numpy as np
import pytest

import bnlab
from tests.verify import plain
from tests.verify.plain import axes, col


def check(fn, mode="train", **options):
    return bnlab.check(fn, mode=mode, progress=False, **{"budget": 200} | options)


def rows(x, scale, bias, eps, ddof=0):
    return scale * (x - x.mean(0)) / np.sqrt(x.var(0, ddof=ddof) + eps) + bias


def over(summed, x, scale, bias, eps):
    return scale * (x - x.mean(summed, keepdims=True)) / np.sqrt(x.var(summed, keepdims=True) + eps) + bias


def planes(x, scale, bias, eps):
    return over((0, 2, 3), x, scale[:, None, None], bias[:, None, None], eps)


def planes_that_take_longer_shapes(x, scale, bias, eps):
    return over((0, 2, 3), x, col(scale, x), col(bias, x), eps)


def sequences(x, scale, bias, eps):
    return over((0, 2), x, scale[:, None], bias[:, None], eps)


def rows_or_planes(x, scale, bias, eps):
    if x.ndim in (2, 4):
        return (rows if x.ndim == 2 else planes)(x, scale, bias, eps)


def given_planes(x, *parameters, eps):
    assert x.ndim == 4 or x.size <= 1024, "it would broadcast into the square of its size"
    scale, bias, mean, var = (p.reshape(1, -1, 1, 1) for p in parameters)
    return (x - mean) / np.sqrt(var + eps) * scale + bias


def rows_backward(dy, x, scale, mean, inv_std):
    x_hat = (x - mean) * inv_std
    return scale * inv_std * (dy - dy.mean(0) - x_hat * (dy * x_hat).mean(0)), (dy * x_hat).sum(0), dy.sum(0)


def planes_running(x, mean, var, momentum):
    return mean + momentum * (x.mean((0, 2, 3)) - mean), var + momentum * (x.var((0, 2, 3)) - var)


@pytest.mark.parametrize(
    ("fn", "mode", "ranks", "words"),
    [
        (rows, "train", (2,), "rank 2 only, (N, C)"),
        (planes, "train", (4,), "rank 4 only, (N, C, H, W)"),
        (planes_that_take_longer_shapes, "train", (4,), "rank 4 only"),
        (sequences, "train", (3,), "rank 3 only"),
        (rows_or_planes, "train", (2, 4), "ranks 2 and 4 only"),
        (given_planes, "inference", (4,), "rank 4 only"),
        (rows_backward, "backward", (2,), "rank 2 only"),
        (planes_running, "running", (4,), "rank 4 only"),
    ],
)
def test_textbook_code_for_some_ranks_passes_and_the_first_line_says_which(fn, mode, ranks, words):
    report = check(fn, mode)
    assert (report.causes, report.ranks) == ([], ranks)
    assert words in str(report).splitlines()[0]
    assert sum("is not judged" in note for note in report.notes) == 4 - len(ranks)


def test_a_fault_in_code_for_one_rank_gets_its_own_cause_and_no_other():
    report = check(lambda x, scale, bias, eps: rows(x, scale, bias, eps, ddof=1))
    assert report.causes == ["the variance divides by n - 1 (unbiased), not n"]


@pytest.mark.parametrize("options", [{"ranks": (2, 4)}, {"strict": True}], ids=str)
def test_ranks_that_are_asked_for_are_required(options):
    report = check(rows, skip="empty batch", **options)
    assert [cause.split(":")[0][:22] for cause in report.causes] == ["it raises an exception"]


def test_large_inputs_are_kept_from_a_rank_that_broadcasts():
    report = check(given_planes, "inference", budget=5000, ranks=(2, 4))
    assert "ranks=4" in str(report)
    assert "AssertionError" not in str(report)


def test_channels_last_code_is_told_how_to_be_checked():
    def last(x, scale, bias, eps):
        return over(tuple(range(x.ndim - 1)), x, scale, bias, eps)

    assert any("layouts='nhwc'" in note for note in check(last).notes)
    assert check(last, layouts="nhwc").ranks == (2, 3, 4, 5)


def sums_only_the_batch(x, scale, bias, eps):
    return over(0, x, col(scale, x), col(bias, x), eps)


def never_reshapes_scale(x, scale, bias, eps):
    return over(axes(x), x, scale, bias, eps)


def never_reshapes_back(x, scale, bias, eps):
    return rows(np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]), scale, bias, eps)


def forgets_the_width(x, scale, bias, eps):
    return over((0, 2, *range(3, x.ndim - 1)), x, col(scale, x), col(bias, x), eps)


def takes_only_square_planes(x, scale, bias, eps):
    return plain.train(x.reshape(*x.shape[:3], x.shape[2]) if x.ndim == 4 else x, scale, bias, eps)


def misspells_a_name_for_planes(x, scale, bias, eps):
    return plain.train(x if x.ndim < 4 else xx, scale, bias, eps)  # noqa: F821


def has_a_wrong_branch_for_volumes(x, scale, bias, eps):
    return over({4: (0, 2, 3), 5: (0, 2, 3)}[x.ndim], x, col(scale, x), col(bias, x), eps)


def divides_by_zero_for_rows(x, scale, bias, eps):
    return plain.train(x, scale, bias, eps + 0 // (math.prod(x.shape[2:]) - (x.ndim == 2)))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (sums_only_the_batch, "the batch axis only"),
        (never_reshapes_scale, "broadcast along the last axis"),
        (never_reshapes_back, "has shape"),
        (forgets_the_width, "axes"),
        (takes_only_square_planes, "not square"),
        (misspells_a_name_for_planes, "NameError"),
        (has_a_wrong_branch_for_volumes, "axes"),
        (divides_by_zero_for_rows, "ZeroDivisionError"),
    ],
)
def test_a_fault_is_not_taken_for_a_rank_left_out(fn, cause):
    assert cause in check(fn).causes[0]
