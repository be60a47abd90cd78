# Set-up. On Colab, set SOURCE to bnlab's git URL ("git+https://...") or to a wheel that you uploaded.
SOURCE = ""

import subprocess
import sys
from importlib import invalidate_caches, metadata, util

if not getattr(util.find_spec("bnlab"), "origin", None):
    assert SOURCE, "bnlab is not installed. Set SOURCE above, then run this cell again."
    keep = [f"{d.name}=={d.version}" for d in map(metadata.distribution, ["numpy", "torch"])]
    pip = subprocess.run([sys.executable, "-m", "pip", "install", SOURCE, *keep], capture_output=True)
    assert pip.returncode == 0, pip.stderr.decode()
    invalidate_caches()

import bnlab

bnlab.show.use_style()
BACKEND = bnlab.cuda_backend()
print("CUDA runs on", "the GPU." if BACKEND == "cuda" else "the emulator: there is no GPU here.")
