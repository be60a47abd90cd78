"""Each prototype and enum of the binding, against the header that NVIDIA ships."""

import re

import pytest

from bnlab.peers import cudnn_api


def tokens(text):
    text = re.sub(r"/\*.*?\*/|//[^\n]*", " ", text, flags=re.DOTALL)
    text = re.sub(r"\b(CUDNNWINAPI|CUDNN_DEPRECATED\w*)\b", " ", text)
    return " ".join(re.findall(r"\w+|\S", text))


OURS = tokens(cudnn_api.DECLARATIONS)
STATEMENTS = [statement.strip() for statement in OURS.split(";") if statement.strip()]
PROTOTYPES = {re.search(r"(\w+) \(", s)[1]: s for s in STATEMENTS if "(" in s}
ENUM = r"typedef enum \{([^}]*)\} (\w+)"


@pytest.fixture(scope="module")
def header():
    if not (files := cudnn_api.wheel_files("include/cudnn*.h")):
        pytest.skip("cuDNN's header comes with the nvidia-cudnn wheel, which is not installed")
    return tokens("\n".join(file.read_text(errors="replace") for file in files))


def enums(text):
    return {name: dict(re.findall(r"(\w+) = (\d+)", body)) for body, name in re.findall(ENUM, text)}


def test_prototypes_match_in_types_names_and_order(header):
    assert len(PROTOTYPES) == 16
    assert [name for name, prototype in PROTOTYPES.items() if f" {prototype} ;" not in header] == []


def test_enum_values_match(header):
    ours, theirs = enums(OURS), enums(header)
    assert len(ours) == 4
    for name, values in ours.items():
        assert values.items() <= theirs[name].items()


def test_handles_are_pointers(header):
    handles = [s for s in STATEMENTS if s.startswith("typedef struct cudnn")]
    assert len(handles) == 3
    assert [handle for handle in handles if handle not in header] == []


def test_the_installed_library_is_the_headers_and_exports_every_call(header, monkeypatch):
    monkeypatch.delenv("BNLAB_CUDNN", raising=False)
    library = cudnn_api.load()
    parts = [re.search(rf"define CUDNN_{part} (\d+)", header)[1] for part in ("MAJOR", "MINOR", "PATCHLEVEL")]
    assert library.version == ".".join(parts)
    assert all(getattr(library.c, name) for name in PROTOTYPES)
