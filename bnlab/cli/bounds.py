from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path
from typing import Annotated, Any

import typer

from bnlab.cli import JsonOption, finish
from bnlab.graph.file_check import check_file
from bnlab.show import Document, Report, Table

_SHOWN = 40
_LIMIT = "A number, numbers joined by commas, or a .npy, .npz or .pb file."


@dataclass(frozen=True)
class BoundsReport(Report):
    exact: bool
    outputs: list[dict[str, Any]]
    equations: list[Any]

    @property
    def ok(self) -> bool:
        return True

    def document(self) -> Document:
        rows = [
            [output["name"], index, _digits(low, ROUND_FLOOR), _digits(high, ROUND_CEILING)]
            for output in self.outputs
            for index, low, high in zip(
                range(_SHOWN), output["lower"].flat, output["upper"].flat, strict=False
            )
        ]
        more = sum(output["lower"].size for output in self.outputs) - len(rows)
        return Document(
            "Exact bounds" if self.exact else "Sound bounds, which may be loose",
            Table(["output", "element", "lower", "upper"], rows),
            f"... and {more:,} more, which --json lists." if more else None,
            *(block for node in self.equations for block in node.document().blocks),
        )


def command(
    model: Annotated[Path, typer.Argument(help="The ONNX file.")],
    lower: Annotated[str, typer.Option(help=_LIMIT)],
    upper: Annotated[str, typer.Option(help=_LIMIT)],
    intervals: Annotated[
        bool, typer.Option("--intervals", help="One layer at a time: quick and loose.")
    ] = False,
    equations: Annotated[
        bool, typer.Option("--equations", help="Add Marabou's equations for each BN.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Bound a model's outputs over a box of inputs."""
    check_file(model)  # before the slow imports
    from bnlab.bounding import affine
    from bnlab.bounding.bounds import limits_of
    from bnlab.bounding.propagate import Network

    network = Network(model)
    limits, exact = limits_of(network, _limit(lower), _limit(upper), intervals)
    named = zip(network.graph.outputs, limits, strict=True)
    outputs = [{"name": value.name, "lower": low, "upper": high} for value, (low, high) in named]
    finish(BoundsReport(exact, outputs, affine.equations(model) if equations else []), as_json)


def _digits(bound: float, outward: str) -> str:
    return f"{float(Context(9, outward).create_decimal(bound)):.9g}"


def _limit(text: str) -> Any:
    from bnlab.verify.comparing.files import load_arrays

    try:
        return [float(part) for part in text.split(",")] if "," in text else float(text)
    except ValueError:
        arrays = load_arrays(Path(text))
        return arrays if len(arrays) != 1 else next(iter(arrays.values()))
