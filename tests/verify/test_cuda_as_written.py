"""`check` on CUDA in other people's conventions: their names, host functions, in place, fused."""

import json
import re

import numpy as np
import pytest

import bnlab
from bnlab.errors import InputError
from bnlab.runtime.emulator.signature import Parameter
from bnlab.verify.adapters.binding import readings

FEW = {"budget": 128, "progress": False, "backend": "emulator"}
FEW["skip"] = ["batch sizes", "channel counts", "plane sizes", "whole shapes"]
LAUNCH = "cdiv(total, 64), 64"

# `fault` plants one at run time, so that all share a compilation.
IN_PLACE = """
namespace net {
__global__ void normalise(int N, float* x, float* mean, float* variance, int batch, int filters, int spatial,
                          int fault) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, f = i / spatial % filters;
  if (i >= N + (fault == 1) || fault == 3) return;
  x[i] = (x[i] - mean[f]) / (fault == 2 ? sqrtf(variance[f]) + 1e-3f : sqrtf(variance[f] + 1e-3f));
}
}"""
FUSED = """
__global__ void bn_add_relu(const int count, const float* d_in, const float* skip, const float* mu,
                            const float* rstd, const float* gamma, const float* beta, float* d_out,
                            int channels, int dim, int fault) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, c = i / dim % channels;
  if (i >= count) return;
  const float y = (d_in[i] - mu[c]) * rstd[c] * gamma[c] + beta[c];
  d_out[i] = fault == 1 ? y + skip[i] : fault == 2 ? fmaxf(y, 0) + skip[i]
      : fmaxf(y + (fault != 3) * skip[i], 0);
}"""
SOLVE = """
#include <cuda_runtime.h>
#include "threads.h"
__global__ void moments(const float* x, double* stats, int n, int c, int fault) {
  const int j = blockIdx.x * THREADS + threadIdx.x;
  if (j >= c) return;
  double sum = 0, squares = 0;
  for (int i = 0; i < n; i++) sum += x[i * c + j];
  for (int i = 0; i < n; i++) squares += (x[i * c + j] - sum / n) * (x[i * c + j] - sum / n);
  stats[j] = sum / n, stats[c + j] = squares / (n - (fault == 1));
}
__global__ void apply(const float* x, const double* stats, const float* g, const float* b, float* y,
                      int c, float eps) {
  for (int j = threadIdx.x; j < c; j += THREADS)
    y[blockIdx.x * c + j] = (x[blockIdx.x * c + j] - stats[j]) / sqrt(stats[c + j] + eps) * g[j] + b[j];
}
extern "C" void solve(const float* input, const float* gamma, const float* beta, float* output, int N, int C,
                      float eps, int fault) {
  double* stats;
  cudaMalloc(&stats, 2 * C * (fault == 2 ? sizeof(float) : sizeof(double)));
  moments<<<(C + THREADS - 1) / THREADS, THREADS>>>(input, stats, N, C, fault);
  apply<<<N, THREADS>>>(input, stats, gamma, beta, output, C, eps);
  cudaDeviceSynchronize();
  cudaFree(stats);
}"""
STEP = """
__global__ void step(const float* x, const float* weight, float* y, float* mean, float* variance,
                     double* save_mean, float* work, int N, int C, int HxW, float momentum, float epsilon) {
  const int c = blockIdx.x, n = N * HxW;
  auto at = [&](int k) { return (k / HxW * C + c) * HxW + k % HxW; };
  double m = 0, v = 0;
  for (int k = 0; k < n; k++) m += x[at(k)] / double(n);
  for (int k = 0; k < n; k++) v += (x[at(k)] - m) * (x[at(k)] - m) / n;
  for (int k = 0; k < n; k++) y[at(k)] = (x[at(k)] - m) / sqrt(v + epsilon) * weight[c];
  work[C + c] = save_mean[c] = m;
  mean[c] = momentum * mean[c] + (1 - momentum) * m;
  variance[c] = momentum * variance[c] + (1 - momentum) * v;
}"""
GRADIENT = """
__global__ void back(float* grad_out, const float* gamma, const float* var, int C, int HW, int total) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < total) grad_out[i] *= gamma[i / HW % C] * rsqrtf(var[i / HW % C] + 1e-3f);
}"""


def check(source, name, launch=LAUNCH, fault=None, **options):
    bind = options.pop("bind", {}) | ({} if fault is None else {"fault": fault})
    return bnlab.check(bnlab.Kernel(source, name), launch=launch, bind=bind, **FEW | options)


def parameters(signature):
    """`*a` is an array, `&a` a const one, `.a` a real number, and `a` a whole one."""
    return [
        Parameter(
            word.lstrip("*&."), np.dtype("f" if word[0] in "*&." else "i"), word[0] in "*&", word[0] == "&", 4
        )
        for word in signature.split()
    ]


@pytest.mark.parametrize(
    ("mode", "signature", "meanings"),
    [
        ("train", "&input &gamma &beta *output N C .eps", "x scale bias y N C eps"),
        ("train", "&d_x *out_ptr B num_features HxW *stream", "x y N C inner null"),
        ("train", "&x *y *mean *var *save_mean .momentum N C",
         "x y running_mean running_var mean momentum N C"),
        ("train", "&x *y *mean *var n c h w", "x y mean var N C H W"),
        ("inference", "nthreads &bottom_data &running_mean &running_var *top_data channels spatial_dim",
         "total x mean var y C inner"),
        ("backward", "&dout &inp &weight &mean &rstd *dinp *dweight *dbias N C L",
         "dy x scale mean inv_std dx dscale dbias N C inner"),
    ],
)  # fmt: skip
def test_usual_names_have_one_reading(mode, signature, meanings):
    (reading,) = readings("k", parameters(signature), mode, {})
    assert list(reading.values()) == meanings.split()


@pytest.mark.parametrize(
    ("signature", "bind", "words"),
    [
        ("&x *y &mean &saved_mean &var C", {}, "Both 'mean' and 'saved_mean'"),
        ("&x *y &mean &std C", {}, "parameter 'std'"),
        ("&x *y &mean &var &p q", {}, "parameters 'p', 'q'"),
        ("&x &mean &var C", {}, "no parameter for the result y"),
        ("&x *y &mean C", {}, "no parameter for var or inv_std"),
        ("&x *y &mean &var N C D H W", {}, "'D'"),
        ("&x *y &mean &var C", {"c": "C"}, "no parameter 'c' to bind"),
        ("&x *y &mean &var C", {"C": "mean"}, "Can't bind"),
        ("&x *y &mean &var C", {"C": "0.5"}, "Can't bind"),
        ("&x *y &mean &var C", {"C": "__import__('os')"}, "Can't bind"),
        ("&x *y &mean &var C", {"var": "3"}, "Can't bind"),
    ],
)
def test_what_names_leave_open_is_an_error(signature, bind, words):
    with pytest.raises(InputError, match=re.escape(words)):
        readings("k", parameters(signature), "inference", bind)


def test_a_kernel_in_place_with_no_scale_bias_or_eps():
    report = check(IN_PLACE, "normalise", fault=0)
    assert report.causes == []
    assert report.bindings["N"] == "total"
    for words in ("in place", "no scale or bias", "eps = 0.001", "eps was measured", "N as total"):
        assert words in " ".join(report.notes)
    assert "eps" not in [group.name for group in report.groups]
    assert "eps is outside the square root" in check(IN_PLACE, "normalise", fault=2).causes[0]
    assert "eps is 1e-3" in check(IN_PLACE, "normalise", fault=0, bind={"eps": 1e-5}).causes[0]


@pytest.mark.slow
def test_a_fault_is_not_blamed_on_a_guess():
    with pytest.raises(InputError, match=r"(?s)N may be total or count.*Out-of-bounds"):
        check(IN_PLACE, "normalise", "cdiv(total + 1, 64), 64", fault=1)
    assert "Out-of-bounds" in check(IN_PLACE, "normalise", fault=1, bind={"N": "total"}).causes[0]
    with pytest.raises(InputError, match="does not change x"):
        check(IN_PLACE, "normalise", fault=3, bind={"N": "total"})
    with pytest.raises(InputError, match="N may be bnlab's N or the kernel's"):
        check(IN_PLACE, "normalise", "cdiv(N, 64), 64", fault=0)


@pytest.mark.slow
def test_an_in_place_kernel_that_does_not_loop_over_a_capped_grid():
    (cause,) = check(IN_PLACE, "normalise", "min(cdiv(total, 64), 100), 64", fault=0).causes
    assert "caps grid.x at 100 blocks" in cause


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (0, None),
        (1, "the ReLU is missing"),
        (2, "the ReLU comes before the residual"),
        (3, "the residual is ignored"),
    ],
)
def test_a_fused_residual_and_relu(fault, cause):
    report = check(FUSED, "bn_add_relu", fault=fault)
    assert [text[: len(cause)] for text in report.causes] == [cause] * bool(cause)
    assert (report.bindings["count"], report.bindings["dim"]) == ("total", "inner")
    if cause:
        with pytest.raises(AssertionError):
            exec(report.snippet, {"fn": bnlab.Kernel(FUSED, "bn_add_relu")})


@pytest.mark.slow
def test_fused_overrides_the_name():
    assert check(FUSED, "bn_add_relu", fault=1, fused=()).causes == []
    assert check(FUSED, "bn_add_relu", fault=2, fused=("relu", "residual")).causes == []


@pytest.mark.parametrize("mode", ["inference", "train"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_fused_function(mode, dtype):
    normalise = bnlab.reference.batch_norm if mode == "inference" else bnlab.reference.batch_norm_train

    def fused(*arrays, eps, residual=0):
        y = normalise(*arrays, eps=eps)
        y = (y if mode == "inference" else y[0]).astype(dtype)
        return np.maximum(y + residual, 0)

    options = {"mode": mode, "dtypes": dtype, "budget": 200, "progress": False}
    assert bnlab.check(fused, fused=("residual", "relu"), **options).causes == []
    if (mode, dtype) == ("inference", "float32"):
        unexpected = bnlab.check(fused, **options)
        assert "ReLU" in unexpected.causes[0]
        assert "--fused relu" in " ".join(unexpected.notes)


@pytest.mark.slow
def test_a_whole_training_step_is_judged_one_mode_at_a_time():
    options = {"launch": "C, 1", "bind": {"work": "zeros(2 * C)"}}
    train, running = check(STEP, "step", **options), check(STEP, "step", mode="running", **options)
    assert (train.mode, train.causes, running.causes, running.convention) == ("train", [], [], "onnx")
    assert "running_mean, running_var" in " ".join(train.notes)
    assert {row.output for row in train.accuracy} == {"y", "mean"}


def test_a_folded_scale_and_shift_is_not_taken_for_training():
    source = """
    __global__ void apply(float* x, const float* scale, const float* shift, int C, int HW, int total) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < total) x[i] = x[i] * scale[i / HW % C] + shift[i / HW % C];
    }"""
    with pytest.raises(InputError, match="only a part of a BatchNorm"):
        check(source, "apply")


@pytest.mark.slow
def test_a_backward_from_the_variance_needs_its_mode_and_eps():
    with pytest.raises(InputError, match="Give the mode"):
        check(GRADIENT, "back")
    with pytest.raises(InputError, match="takes no eps"):
        check(GRADIENT, "back", mode="backward_eval")
    assert check(GRADIENT, "back", mode="backward_eval", bind={"eps": 1e-3}).causes == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (0, ""),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in ((1, "by n - 1"), (2, "Out-of-bounds"))),
    ],
)
def test_a_host_function_from_the_command_line(cli, tmp_path_factory, fault, cause):
    folder = tmp_path_factory.getbasetemp() / "solve"
    (folder / "include").mkdir(parents=True, exist_ok=True)
    (folder / "include" / "threads.h").write_text("constexpr int THREADS = WIDTH;")
    (folder / "answer.cu").write_text(SOLVE)
    options = "-I", folder / "include", "-D", "WIDTH=4", "--backend", "emulator", "--budget", "128"
    result = cli(
        "check",
        folder / "answer.cu",
        "--bind",
        f"fault={fault}",
        "--json",
        "--skip",
        ",".join(FEW["skip"]),
        *options,
    )
    report = json.loads(result.out)
    assert (result.code, report["mode"], report["ranks"]) == (bool(cause), "train", [2])
    assert cause in "".join(report["causes"])
    if cause:
        with pytest.raises(AssertionError):
            exec(report["snippet"], {})


@pytest.mark.parametrize(
    "options", [{"bind": {"x": "y"}}, {"fused": "gelu"}, {"fused": "relu", "mode": "running"}]
)
def test_options_that_do_not_apply(options):
    with pytest.raises(InputError):
        bnlab.check(lambda *arrays, **settings: None, **options)
