"""An `onnx.backend` (anything with `prepare(model).run(inputs)`) as the thing to check."""

from collections.abc import Callable
from typing import Any

import onnx

from bnlab.verify.adapters.target import Target
from bnlab.verify.cases import Case
from bnlab.verify.comparing.difference import Array
from bnlab.verify.suite.entries import Entry
from bnlab.verify.suite.modes import MODES, one_of
from bnlab.verify.suite.node_model import OPSET, node_feeds, node_model, require_onnx_mode

_OLDER = (6, 7, 9, 13, 14)  # each spells the mode in its own way


class OnnxTarget(Target):
    kind = "an ONNX back end"
    layouts = ("contiguous",)
    convention = "onnx"

    def __init__(self, backend: Any, mode: str, opset: int | None, device: str | None) -> None:
        require_onnx_mode(mode)
        self.engine, self.chosen, self.devices = backend, opset, [device] if device else []
        self.opset = (
            OPSET if opset is None else one_of(opset, range(6, onnx.defs.onnx_opset_version() + 1), "opset")
        )
        self.name = getattr(backend, "__name__", type(backend).__name__)
        self.backend = f"an ONNX back end at opset {self.opset}" + (f" on {device}" if device else "")
        self.arguments = (f", opset={opset}" if opset else "") + (f", backend={device!r}" if device else "")
        self.mixed = self.opset >= 15

    def adjust(self, entries: list[Entry]) -> list[Entry]:
        """Unless one opset was asked for, the older ones are probed too. An engine may refuse them."""
        if self.chosen:
            return entries
        plain = entries[0].case.but(mixed=False)
        older = [plain.but(opset=opset, shape=(n, *plain.shape[1:])) for opset in _OLDER for n in (3, 4)]
        if plain.mode == "inference":
            older.append(plain.but(opset=7, shape=(3, 12), spatial=False))
        return entries + [Entry("older opsets", case) for case in older]

    def function(self, case: Case) -> Callable[..., Any]:
        def call(*arrays: Array, **keywords: float) -> Any:
            inputs = dict(zip(MODES[case.mode].inputs, arrays, strict=True)) | keywords
            feeds = node_feeds(inputs)
            if not case.spatial:  # every element of a sample has parameters of its own
                c = case.shape[1]
                each = (c // 2, 2) if c % 2 == 0 else (1, c)
                feeds = {name: a.reshape(*a.shape[:-1], *each) for name, a in feeds.items()}
            model = node_model(case.mode, feeds, inputs, case.opset or self.opset)
            results = self.engine.prepare(model, *self.devices).run(list(feeds.values()))
            if case.mode == "running":
                return results[1], results[2]
            return results[0] if case.spatial else results[0].reshape(case.shape)

        return call
