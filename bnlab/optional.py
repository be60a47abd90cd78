"""Imports of packages that only some of bnlab needs."""

import sys
from importlib import import_module
from typing import Any

from bnlab.errors import BackendError


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import `module`, or say that `purpose` needs it. `package` is its name on PyPI, if that differs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise BackendError(
            f"{purpose} needs {package} ({error}). Install it: pip install {package}"
        ) from error


def tracing_compiler() -> Any:
    """`torch.compiler` while it traces the caller, or else None. It imports nothing."""
    if (compiler := sys.modules.get("torch.compiler")) and compiler.is_dynamo_compiling():
        return compiler
    return None


def is_module(value: Any) -> bool:
    """Whether it is a torch.nn.Module. It imports nothing."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)
