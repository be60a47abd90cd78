"""Refuses a file whose size or first bytes rule out a model. It needs no ONNX, which is slow to import."""

from pathlib import Path

from bnlab.errors import ModelError

MAX_BYTES = 2**31 - 1  # protobuf's limit for one message; it holds for a model with its side files
_FIRST_FIELDS = range(1, 9)  # of ModelProto, from ir_version to opset_import
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export the module with bnlab.export",
    b"\x80": "a Python pickle. Export the module with bnlab.export",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the model",
    b"\x93NUMPY": "a NumPy array. Pass the model's .onnx file",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"<!": "a web page. Download the raw file",
}


def check_file(path: Path) -> None:
    try:
        if not path.exists():
            raise ModelError(f"The model file '{path}' does not exist. Check the path.")
        if not path.is_file():
            raise ModelError(f"'{path}' is not a regular file. Pass the model's .onnx file.")
        size = path.stat().st_size
        if size == 0:
            raise ModelError(f"'{path}' is empty. Export or download the model again.")
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise ModelError(f"Can't read '{path}': {error}. Check the path and its permissions.") from error
    for magic, what in _LOOKALIKES.items():
        if head.startswith(magic):
            raise ModelError(f"'{path}' is not an ONNX model: it looks like {what}.")
    if head[0] >> 3 not in _FIRST_FIELDS:  # protobuf starts with a tag: the field's number, then 3 bits
        raise not_a_model(path)
    if size > MAX_BYTES:
        raise ModelError(f"'{path}' has {size:,} bytes; the limit is 2 GiB. Split the model.")


def not_a_model(path: Path) -> ModelError:
    return ModelError(
        f"'{path}' is not an ONNX model, or is truncated or corrupt. "
        "Pass a binary .onnx file, as bnlab.export and onnx.save write, or download it again."
    )
