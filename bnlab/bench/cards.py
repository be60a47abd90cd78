"""Shows what was recorded on real GPUs, to readers who may have none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bnlab.bench import record as records
from bnlab.bench.report import Bench
from bnlab.show import Block, Displayable, Document, Heading, Table, Text, verdict
from bnlab.show.batch_limits import cudnn_blocks
from bnlab.zoo import data_path

SECTIONS = ("check", "cudnn", "bench")


@dataclass
class Recorded(Displayable):
    cards: list[records.Record]
    sections: Sequence[str] = SECTIONS

    def document(self) -> Document:
        blocks: list[Block | str] = []
        for card in self.cards:
            for name in self.sections:
                if section := card.get(name):
                    same = section["templates"] == records.templates_hash("cuda")
                    age = "today's kernel templates and runtime" if same else "code that has changed since"
                    blocks.append(Heading(f"Recorded on {card['card']}: {name}"))
                    blocks.append(Text(f"Not run here: recorded on {section['date']}, with {age}.", "muted"))
                    blocks += _BLOCKS[name](section)
        absent = "Nothing has been recorded on a GPU. `make gpu-check` and `make gpu-bench` make a record."
        return Document("", *(blocks or [absent]))


def recorded(*sections: str, folder: Path | None = None) -> Recorded:
    """The records that ship with bnlab. `sections` picks among "check", "cudnn" and "bench"."""
    paths = sorted((folder or data_path("references/gpu")).glob("*.json"))
    return Recorded([records.load(path, [records.CARD]) for path in paths], sections or SECTIONS)


def _verdict(part: records.Record) -> Text:
    """Records from before `state` existed have only `ok`, and call a time-out a failure."""
    failed = part["summary"].partition("failed: ")[2].split(", ")
    if "state" not in part and all(name.endswith("(out of time)") for name in failed):
        return Text("not finished", "muted")
    return Text(part["state"], "muted") if part["ok"] is None and "state" in part else verdict(part["ok"])


def _check(section: records.Record) -> list[Block | str]:
    rows = [[name, _verdict(part), part["summary"]] for name, part in section["parts"].items()]
    versions = ", ".join(f"{name} {version}" for name, version in section["versions"].items())
    return [f"Versions: {versions}.", Table(["part", "verdict", "result"], rows)]


def _bench(section: records.Record) -> list[Block | str]:
    return [*Bench(section, cases=False).document().blocks[1:]]


_BLOCKS = {"check": _check, "cudnn": cudnn_blocks, "bench": _bench}
