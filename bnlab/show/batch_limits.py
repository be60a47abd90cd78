"""Displays for the batch-1025 case: what a cuDNN did, and which launch designs pass at which batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from bnlab.show.blocks import Block, Table, Text
from bnlab.show.style import FAIL, MUTED, PASS, figure


def cudnn_blocks(found: Mapping[str, Any]) -> list[Block | str]:
    """`found` is the "cudnn" entry of the case's JSON report."""
    name = f"cuDNN {found['version']}" if found["version"] else "cuDNN"
    blocks: list[Block | str] = []
    if found["not_run"]:
        blocks.append(Text(f"{name} was not run. {found['not_run']}", "muted"))
    else:
        blocks.append(f"{name} returned {found['status']} for the original call at (1025,512,1,1).")
        if found["error"] is None:
            blocks.append("It refused the call, so there are no values to check.")
        else:
            error = float(found["error"])
            blocks.append(f"On random data, with the output filled with NaN first, it is off by {error:.1e}.")
            if found["ok"]:
                blocks.append("It accepts a batch of 1025: the old failure does not occur with it.")
    if found["limits"]:
        lines: dict[tuple[str, str], list[str]] = {}
        for limit in found["limits"]:
            cell = (
                f"{limit['largest']} ({limit['refusal']})" if limit["refusal"] else f">= {limit['largest']}"
            )
            lines.setdefault((limit["pass_name"], limit["mode"]), []).append(
                cell.replace("CUDNN_STATUS_", "")
            )
        ranks = dict.fromkeys(f"rank {limit['rank']}" for limit in found["limits"])
        blocks += [
            "The largest float32 batch that it accepts, with the status just past it. "
            f'">=" means that it refused nothing within {found["budget_mb"]:g} MB.',
            Table(["pass", "mode", *ranks], [[*key, *cells] for key, cells in lines.items()]),
        ]
    history = [[limit["batch"], limit["applies"], limit["source"]] for limit in found["history"]]
    return [*blocks, Table(["historical limit", "where", "source"], history)]


def draw_trials(trials: Sequence[tuple[str, int, bool]], title: str) -> Any:
    """A mark for each (design, batch, passed). Batches are spaced evenly, so that neighbours stay apart."""
    designs = list(dict.fromkeys(design for design, _, _ in trials))
    batches = sorted({batch for _, batch, _ in trials})
    made, axes = figure(size=(7.5, 1.2 + 0.38 * len(designs)))
    for passed, style in ((True, {"marker": "o", "color": PASS}), (False, {"marker": "X", "color": FAIL})):
        points = [(batches.index(b), designs.index(d)) for d, b, ok in trials if ok == passed]
        if points:
            axes.scatter(*zip(*points, strict=True), s=90, label="pass" if passed else "fail", **style)
    for limit, meaning in ((1024, "threads a block"), (65535, "blocks on grid.y")):
        if limit in batches:
            axes.axvline(edge := batches.index(limit) + 0.5, color=MUTED, lw=1, ls="--")
            axes.text(edge, -0.55, f" most {meaning}", color=MUTED, fontsize=8)
    axes.set_xticks(range(len(batches)), map(str, batches))
    axes.set_yticks(range(len(designs)), designs)
    axes.set(xlabel="batch size", ylim=(len(designs) - 0.5, -0.9), xlim=(-0.5, len(batches) - 0.3))
    axes.set_title(title, fontsize=10)
    made.legend(loc="outside lower left", ncols=2, frameon=False)
    return made
