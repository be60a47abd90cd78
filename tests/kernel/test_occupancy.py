import itertools
import re
import subprocess
from pathlib import Path

import pytest

import bnlab
from bnlab.kernel.profile import cards
from bnlab.runtime import cxx
from bnlab.runtime.cuda import nvrtc

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

SOURCE = """
__global__ void other(float* y) { y[0] = 1; }
__global__ void k(float* y, int n) {
  __shared__ float s[4000];
  float own[300];
  for (int i = 0; i < n; i++) own[i] = y[i];
  s[threadIdx.x] = own[int(y[0])];
  __syncthreads();
  y[threadIdx.x] = s[n];
}"""


@pytest.mark.parametrize("card", ["Tesla T4", "NVIDIA A100-SXM4-80GB", "h100", "rtx4090"])
def test_resources_are_what_ptxas_reports(card):
    held = bnlab.Kernel(SOURCE, "k").occupancy((8, 8), card, shared=100)
    text = SOURCE.replace("__global__ void other", "inline __device__ void other")
    log = nvrtc.build(text, held.arch, options=["--ptxas-options=-v"]).log
    said = [int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes smem", "bytes stack")]
    assert [held.registers, held.shared - 100, held.local] == said
    assert held.limit == "shared memory"
    assert [finding.kind for finding in held.findings] == ["occupancy", "local memory"]


def test_a_card_is_named_or_refused():
    kernel = bnlab.Kernel(SOURCE, "other")
    small, large = kernel.occupancy(32, "sm_86"), kernel.occupancy(256, "A10")
    assert (small.blocks, small.limit, large.occupancy, large.findings) == (16, "blocks", 1, [])
    with pytest.raises(bnlab.BnlabError, match="No card is known as 'A1000'"):
        kernel.occupancy(32, "A1000")


def test_against_nvidias_calculator(tmp_path):
    folder = nvrtc.headers()
    if not folder or not Path(folder, "cuda_occupancy.h").exists():
        pytest.skip("needs cuda_occupancy.h")
    (tmp_path / "a.cpp").write_text("""
    #include <cstdio>
    #include <cuda_occupancy.h>
    int main() {
      for (int cc, warps, kb, threads, registers, shared;
           scanf("%d %d %d %d %d %d", &cc, &warps, &kb, &threads, &registers, &shared) == 6;) {
        cudaOccDeviceProp p;
        p.computeMajor = cc / 10, p.computeMinor = cc % 10, p.warpSize = 32, p.numSms = 1;
        p.maxThreadsPerBlock = 1024, p.maxThreadsPerMultiprocessor = 32 * warps;
        p.regsPerBlock = p.regsPerMultiprocessor = 65536;
        p.sharedMemPerBlock = 48 << 10, p.sharedMemPerMultiprocessor = kb << 10;
        p.reservedSharedMemPerBlock = cc >= 80 ? 1024 : 0;
        cudaOccFuncAttributes f;
        f.maxThreadsPerBlock = 1024, f.numRegs = registers, f.sharedSizeBytes = shared;
        cudaOccDeviceState state;
        cudaOccResult r;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&r, &p, &f, &state, threads, 0)) return 1;
        printf("%d ", r.activeBlocksPerMultiprocessor);
      }
    }""")
    subprocess.run([*cxx.compiler(), f"-I{folder}", "a.cpp", "-o", "a"], cwd=tmp_path, check=True)
    threads, registers = (1, 32, 33, 96, 256, 416, 768, 1024), (4, 32, 33, 41, 64, 65, 128, 169, 255)
    cases = list(itertools.product(cards.LIMITS, threads, registers, (0, 1, 2049, 4224, 12000, 33000, 49152)))
    text = "\n".join(
        f"{cc} {cards.LIMITS[cc].warps} {cards.LIMITS[cc].shared} {t} {r} {s}" for cc, t, r, s in cases
    )
    said = subprocess.run([tmp_path / "a"], input=text, capture_output=True, text=True, check=True).stdout
    assert [cards.resident_blocks(*case)[1] for case in cases] == list(map(int, said.split()))
