"""A launch is judged at sizes that are too large to run."""

import pytest

import bnlab
from bnlab.verify.adapters.launch import caps, launch_rule
from bnlab.verify.starters import starter

SOURCE = """__global__ void bn(const float* x, const float* scale, const float* bias, const float* mean,
                   const float* var, float* y, int C, int inner, int total, float eps) {
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < total; i += STRIDE) {
        int c = i / inner % C;
        y[i] = (x[i] - mean[c]) * rsqrtf(var[c] + eps) * scale[c] + bias[c];
    }
}"""
CAPPED = "min(cdiv(total, 64), 100), 64"


@pytest.fixture
def check(cuda_backend):
    def run(source, name, launch, **options):
        options = {"launch": launch, "backend": cuda_backend, "budget": 128, "progress": False} | options
        return bnlab.check(bnlab.Kernel(source, name), **options)

    return run


@pytest.mark.parametrize(
    ("launch", "condition"),
    [
        ("cdiv(total, 256), 256, 4 * C", "C > 12288"),
        ("cdiv(total, 256), 256, 2 * N * inner", "N*H*W > 24576"),
    ],
)
def test_an_illegal_launch_past_the_budget(check, launch, condition):
    (cause,) = check(starter(".cu"), "batch_norm", launch).causes
    assert cause.startswith(f"it fails only for {condition}")
    assert check(starter(".cu"), "batch_norm", launch, skip="launch limits").ok


def test_a_long_axis_on_grid_y(check):
    source = starter(".cu").replace("blockIdx.x", "blockIdx.y")
    report = check(source, "batch_norm", "dim3(1, cdiv(total, 256)), 256")
    assert f"only for N*C*H*W > {65535 * 256} " in report.causes[0]
    with pytest.raises(AssertionError, match="at most 65535"):
        exec(report.snippet, {"fn": bnlab.Kernel(source, "batch_norm")})


@pytest.mark.parametrize("stride", ["gridDim.x * blockDim.x", "6400"])
def test_a_capped_grid_is_right_if_the_kernel_loops(check, stride):
    assert check(SOURCE.replace("STRIDE", stride), "bn", CAPPED).causes == []


def test_a_capped_grid_with_no_loop(check):
    (cause,) = check(starter(".cu"), "batch_norm", CAPPED).causes
    assert "caps grid.x at 100 blocks" in cause


def test_caps_are_read_from_the_rule():
    (cap,) = caps(launch_rule("dim3(N, min(cdiv(C, 32), 500)), 32"))
    assert (cap.axis, cap.blocks) == (1, 500)
    assert 500 * 32 < cap.past[1] <= 501 * 32
    assert not list(caps(launch_rule("dim3(C, 4), min(count, 1024)")))


def test_a_kernel_that_is_told_of_no_plane_is_one_for_rows(check):
    source = SOURCE.replace("int inner, int total", "int N").replace("total", "N * C").replace(" / inner", "")
    report = check(source.replace("STRIDE", "N * C"), "bn", "cdiv(N * C, 64), 64")
    assert (report.causes, report.ranks) == ([], (2,))
