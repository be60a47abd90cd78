"""One exercise: its stub, its solution, and a check that names the mistake."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bnlab.errors import BnlabError
from bnlab.kernel import Accesses, Kernel, Source
from bnlab.runtime.backends import cuda_backend
from bnlab.runtime.emulator.lexical import code_of
from bnlab.show import Code, Displayable, Document, Report, Text
from bnlab.verify.comparing.compare import compare

UNWRITTEN = np.float32(-7777)
_SOLUTION = re.compile(r"  // SOLUTION\n(.*?)  // END\n", re.DOTALL)

Formula = Callable[[Any], Any]  # from the arguments, as attributes, to the output or a tuple of outputs
Rule = tuple[Callable[[Accesses], bool], str]  # what must hold of the accesses, and what to say if not


def uniform(seed: int) -> Callable[..., np.ndarray]:
    """A maker of off-centre inputs."""
    rng = np.random.default_rng(seed)
    return lambda *shape, low=-3, high=5: rng.uniform(low, high, shape).astype(np.float32)


def blank(*shape: int) -> np.ndarray:
    return np.full(shape, UNWRITTEN)


def once(name: str) -> Rule:
    return (
        lambda a: all(t.bytes == t.distinct for t in a.traffic if t.buffer == name),
        f"The values are right, but an element of {name} is read more than once.",
    )


@dataclass(frozen=True)
class Exercise(Displayable):
    name: str
    grid: Any
    block: Any
    arguments: SimpleNamespace = field(repr=False)  # in the kernel's order
    outputs: Sequence[str]
    formula: Formula = field(repr=False)
    mistakes: Mapping[str, Formula] = field(default_factory=dict, repr=False)
    rules: Sequence[Rule] = field(default=(), repr=False)
    rtol: float = 1e-5
    near: str = ""  # what to say of a result that is only a little off
    pictured: Sequence[str] = ()  # the buffers to draw, if not all

    @property
    def stub(self) -> Code:
        def hint(match: re.Match[str]) -> str:
            lines = match[1].count("\n")
            return f"  // Your code: about {lines} line{'s' * (lines > 1)}.\n"

        return Code(_SOLUTION.sub(hint, self._text()), "cuda")

    @property
    def solution(self) -> Code:
        return Code(_SOLUTION.sub(r"\1", self._text()), "cuda")

    def document(self) -> Document:
        return Document(f"Exercise {self.name}: grid {self.grid}, block {self.block}", self.stub)

    def check(self, source: str | Source) -> Attempt:
        """Run `source` under the emulator's checks, and then on the GPU if there is one. Never raises."""
        text = source.text if isinstance(source, Source) else source
        if code_of(text).split() == code_of(self.stub).split():
            return Attempt(self, False, "Not solved yet: fill in the stub, and run the cell again.", [])
        accesses, backends = None, ["emulator"]
        try:
            kernel, values = Kernel(source, self.name), self._fresh()
            accesses = kernel.record(self.grid, self.block, *values.values(), timeout=1)
            broken = (message for holds, message in self.rules if not holds(accesses))
            problem = self._diagnose(values) or next(broken, "")
            if not problem and cuda_backend() == "cuda":
                backends.append("cuda")
                kernel.launch(self.grid, self.block, *(values := self._fresh()).values(), backend="cuda")
                problem = self._diagnose(values)
        except BnlabError as error:
            problem = str(error)
        return Attempt(self, not problem, problem or "Solved.", backends, accesses)

    def target(self) -> Accesses:
        """The accesses that the solution makes."""
        return Kernel(self.solution, self.name).record(self.grid, self.block, *self._fresh().values())

    def _text(self) -> str:
        return (Path(__file__).with_name("puzzles") / f"{self.name}.cu").read_text(encoding="utf-8")

    def _fresh(self) -> dict[str, Any]:
        return {
            name: np.copy(v) if isinstance(v, np.ndarray) else v for name, v in vars(self.arguments).items()
        }

    def _diagnose(self, values: dict[str, Any]) -> str:
        got = {name: values[name] for name in self.outputs}
        for name, array in got.items():
            if (missed := np.flatnonzero(array == UNWRITTEN)).size:
                return (
                    f"{missed.size} of the {array.size} elements of {name} are never written, "
                    f"from {name}[{missed[0]}] on."
                )
        wide = {
            n: v.astype(np.float64) if isinstance(v, np.ndarray) else v
            for n, v in vars(self.arguments).items()
        }

        def wrong(formula: Formula, rtol: float = self.rtol) -> str:
            result = formula(SimpleNamespace(**wide))
            for name, expected in zip(got, result if isinstance(result, tuple) else [result], strict=True):
                actual, expected = got[name].ravel(), np.ravel(expected)
                report = compare(actual, expected, rtol=rtol, atol=1e-5)
                if not report.ok:
                    (i,) = report.outputs[0].index or (0,)
                    return f"{name}[{i}] is {actual[i]:.6g}, but should be {expected[i]:.6g}."
            return ""

        if not (difference := wrong(self.formula)):
            return ""
        causes = [text for text, formula in self.mistakes.items() if not wrong(formula)]
        causes += [self.near] * (not wrong(self.formula, 0.2))
        return f"{causes[0]} {difference}".strip() if causes else difference


@dataclass
class Attempt(Report):
    exercise: Exercise = field(repr=False)
    solved: bool
    message: str
    backends: list[str]
    accesses: Accesses | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.solved

    def document(self) -> Document:
        tone: Any = "pass" if self.ok else "fail" if self.backends else "muted"
        where = " and ".join({"cuda": "the GPU"}.get(name, "the emulator") for name in self.backends)
        summary, _, quoted = self.message.partition("\n")  # compiler output and lines of source follow
        return Document(
            "",
            Text(f"{self.exercise.name}: {summary}", tone),
            Code(quoted, "text") if quoted else None,
            Text(f"Checked on {where}.", "muted") if where else None,
        )

    def plot(self) -> Any:
        """The attempt's accesses or, if it made none, the ones to aim for."""
        own = self.accesses if self.accesses and self.accesses.buffers else None
        accesses = own or self.exercise.target()
        made = accesses.plot(*(b.name for b in accesses.buffers if b.name in self.exercise.pictured))
        made.suptitle("Your accesses" if own else "The accesses to aim for", fontsize=10)
        return made

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self.document(), self.plot())
