"""`python -m bnlab.reproduce.regenerate [ROOT]` rewrites models/*.onnx and references/*.json."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from bnlab.reference import Array
from bnlab.reproduce.models import export_case
from bnlab.zoo.cases import CASES, PublishedCase
from bnlab.zoo.models import MODELS


def regenerate(root: Path) -> list[Path]:
    """Write everything that is computed. references/published.toml is only ever read."""
    for folder in ("models", "references"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    written = [export_case(name, root / "models") for name in MODELS]
    for case in CASES.values():
        written.append(path := root / "references" / f"{case.name}.json")
        text = json.dumps(_record(case), indent=2)
        # One line for each list of numbers.
        path.write_text(re.sub(r"\[[^][{]*\]", lambda m: json.dumps(json.loads(m[0])), text) + "\n")
    return written


def _record(case: PublishedCase) -> dict[str, Any]:
    return {
        "source": case.source,
        "mode": case.mode,
        "eps": case.eps,
        **({} if case.model_input is None else {"model_input": _array(case.model_input)}),
        "inputs": {name: _array(a) for name, a in case.arguments.items()},
        "float64": {name: _array(a) for name, a in case.exact().items()},
    }


def _array(a: Array) -> dict[str, Any]:
    """As in published.toml, `values` repeat to fill the shape."""
    values = a.ravel()
    return {"shape": a.shape, "values": (values[:1] if (values == values[0]).all() else values).tolist()}


if __name__ == "__main__":
    print(*regenerate(Path(*sys.argv[1:])), sep="\n")
