"""bnlab: a workbench for Batch Normalization.

Each public name is imported on first use, so `import bnlab` costs next to nothing.
"""

from importlib import import_module
from typing import Any

from bnlab.errors import BnlabError

__version__ = "0.1.0"

_HOMES = {
    "HostFunction": "bnlab.kernel",
    "Kernel": "bnlab.kernel",
    "audit": "bnlab.verify.models.audit",
    "batch_norm": "bnlab.functional",
    "batch_norm_backward": "bnlab.functional",
    "batch_norm_train": "bnlab.functional",
    "bounds": "bnlab.bounding.bounds",
    "check": "bnlab.verify.suite.check",
    "collapse": "bnlab.bounding.affine",
    "compare": "bnlab.verify.comparing.compare",
    "compile": "bnlab.model",
    "cuda_backend": "bnlab.runtime.backends",
    "diff": "bnlab.verify.models.diff",
    "equations": "bnlab.bounding.affine",
    "export": "bnlab.exporting",
    "fold": "bnlab.folding.fold",
    "generate": "bnlab.standalone",
    "get_num_threads": "bnlab.runtime.cpu.threads",
    "recalibrate": "bnlab.recalibration",
    "run_cuda": "bnlab.kernel",
    "set_num_threads": "bnlab.runtime.cpu.threads",
    "update_running": "bnlab.functional",
}
_MODULES = ("nn", "reference", "show", "zoo")

__all__ = ["BnlabError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"bnlab.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'bnlab' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext bnlab` calls."""
    import_module("bnlab.magic").register(shell)


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
