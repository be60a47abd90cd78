import json

import numpy as np
import pytest

import bnlab

gather = bnlab.Kernel(
    """
template <class T> __global__ void gather(const T* x, T* y, int stride, int shift, int rounds) {
  for (int r = 0; r < rounds; r++) {
    int i = (r * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    y[i] = x[i * stride + shift];
  }
}""",
    "gather<float>",
)


def record(stride=1, shift=0, rounds=1, kernel=gather):
    return kernel.record(2, 64, np.ones(4096, "f"), np.zeros(512, "f"), stride, shift, rounds)


@pytest.mark.parametrize(
    ("stride", "shift", "moved", "share"),
    [(1, 0, 128, 1), (1, 1, 160, 0.8), (2, 0, 256, 0.5), (8, 0, 1024, 1 / 8), (0, 0, 32, 1)],
)
def test_sectors_of_each_warp_request(stride, shift, moved, share):
    accesses = record(stride, shift, rounds=3)
    x, y = accesses.traffic
    assert (x.buffer, x.kind, x.requests, x.moved, x.coalescing) == ("x", "read", 12, 12 * moved, share)
    assert (y.buffer, y.kind, y.coalescing) == ("y", "write", 1)
    assert x.distinct == (x.bytes if stride else 4)
    assert accesses.bytes_read == accesses.bytes_written == 3 * 128 * 4


def test_records_say_who_touched_what_and_where():
    rows = record(stride=3).records
    reads = rows[rows["kind"] == 0]
    assert (reads["offset"] == 12 * (64 * reads["block"] + reads["thread"])).all()
    assert len(reads) == 128
    assert set(rows["line"]) == {5}


def test_a_vector_is_one_access():
    accesses = record(kernel=bnlab.Kernel(gather.source, "gather<float4>"))
    assert set(accesses.records["bytes"]) == {16}
    assert accesses.total("requests", "x") == 4


def test_shared_memory_of_a_template_is_recorded_and_variables_are_not():
    source = """
    __device__ float bias = 1;
    template <class T> __global__ void k(T* y) {
      __shared__ T stage[32];
      stage[threadIdx.x] = bias;
      __syncthreads();
      y[threadIdx.x] = stage[31 - threadIdx.x];
    }"""
    accesses = bnlab.Kernel(source, "k<float>").record(1, 32, np.zeros(32, "f"))
    rows = [(t.buffer, t.space, t.kind, t.bytes) for t in accesses.traffic]
    assert sorted(rows) == [
        ("stage", "shared", "read", 128),
        ("stage", "shared", "write", 128),
        ("y", "global", "write", 128),
    ]


def test_displays():
    pytest.importorskip("matplotlib")
    accesses = record(stride=2)
    assert "on the emulator" in str(accesses)
    assert json.loads(json.dumps(accesses.to_dict()))["bytes_read"] == 512
    x, y = accesses.plot().axes
    assert "50% coalesced" in x.get_title()
    assert len(y.collections[0].get_paths()) == 128
    with pytest.raises(bnlab.BnlabError, match="only: x, y"):
        accesses.plot("z")


def test_a_launch_with_no_accesses_or_more_than_are_kept():
    assert record(rounds=0).bytes_read == 0
    assert record().complete
    large = gather.record(1024, 1024, np.ones(1, "f"), np.zeros(2**20, "f"), 0, 0, 1)
    assert (large.complete, len(large.records)) == (False, 2_000_000)
    assert large.total("distinct", "y") == large.bytes_read == 2**22
    assert large.total("requests") == 2**16
