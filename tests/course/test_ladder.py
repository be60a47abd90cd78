"""The rungs themselves are in the notebooks, which assert what they claim."""

import bnlab
from bnlab.course import Ladder

COPY = """__global__ void copy(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i];
}"""


def copy(short):
    def run(launch, b):
        launch(bnlab.Kernel(COPY, "copy"), -(-b.size // 256), 256, b.x, b.y, b.size - short)
        return b.y

    return run


def test_only_a_right_rung_is_measured_and_only_a_gpu_gives_times():
    ladder = Ladder(lambda b: b.x, floor=2)
    right, wrong = ladder.climb("right", copy(0)), ladder.climb("wrong", copy(1))
    assert (right.ok, right.tensors, right.requests, right.coalescing) == (True, 2, 2000 / 32, 1)
    assert (wrong.ok, wrong.tensors, wrong.seconds) == (False, None, None)
    on_gpu = bnlab.cuda_backend() == "cuda"
    assert (
        (right.seconds is not None) == (right.share is not None) == ("microseconds" in str(ladder)) == on_gpu
    )
