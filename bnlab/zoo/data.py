"""Finds models/, references/ and notebooks/: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def data_path(relative: str) -> Path:
    """For example `data_path("models/sofie_batchnorm2d.onnx")`."""
    packaged = _PACKAGE / "data"
    return (packaged if packaged.is_dir() else _PACKAGE.parent) / relative
