"""`model.plan`: what was fused and launched, and why."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bnlab.codegen import render
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.schedule import Schedule
from bnlab.codegen.operators.work import Convolve, Normalize, Pool, Product, Slide, Train
from bnlab.codegen.program import Launch, Program, Step
from bnlab.codegen.tracer import Traced
from bnlab.show import Code, Displayable, Document, Table, Text

_LISTED = 12


@dataclass(frozen=True)
class Choice:
    """A strategy, and the kernels that it launches."""

    strategy: str
    why: str
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class PlanStep:
    """Nodes that run together. Before a call has fixed the sizes, there may be several `choices`."""

    operators: tuple[str, ...]
    nodes: tuple[str, ...]
    fusion: str
    choices: tuple[Choice, ...]
    formula: tuple[str, ...]
    _program: Program = field(repr=False, compare=False)
    _step: Step = field(repr=False, compare=False)

    def source(self) -> Code:
        """This step's kernels, in the back end's language. Their helpers are in `Model.source`."""
        launches = (launch for _, strategy in self._step.reachable() for launch in strategy.launches)
        kernels = {launch.function for launch in launches if isinstance(launch, Launch)}
        text = render.definitions(self._program, kernels) or f"// No kernel: {self.choices[0].why}."
        return Code(f"{text}\n", self._program.target)


@dataclass(frozen=True, repr=False)
class Plan(Displayable):
    """A sequence of steps. `ahead` names the nodes evaluated ahead, and `views` those that cost nothing."""

    backend: str
    inputs: str
    steps: tuple[PlanStep, ...] = ()
    ahead: tuple[str, ...] = ()
    views: tuple[str, ...] = ()

    @classmethod
    def of(cls, backend: str, inputs: str, traced: Traced, schedule: Schedule, program: Program) -> "Plan":
        """`program` is the schedule's own, or that with its strategies decided."""
        steps = []
        for group, step in zip(schedule.groups, program.steps, strict=True):
            choices = []
            for _, each in step.reachable():
                kernels = (
                    program.functions[x.function] if isinstance(x, Launch) else "BLAS" for x in each.launches
                )
                choices.append(Choice(each.name, each.why, tuple(kernels)))
            operators = tuple(node.op_type for node in group.nodes)
            fusion = "" if step.strategies[0].name == "plain" else _fusion(group)
            steps.append(PlanStep(operators, step.nodes, fusion, tuple(choices), step.formula, program, step))
        return cls(
            backend, inputs, tuple(steps), tuple(map(str, traced.ahead)), tuple(map(str, traced.views))
        )

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[PlanStep]:
        return iter(self.steps)

    def __getitem__(self, index: int) -> PlanStep:
        return self.steps[index]

    def __repr__(self) -> str:
        return str(self)

    def document(self) -> Document:
        rows: list[list[object]] = []
        for number, step in enumerate(self.steps, 1):
            nodes = "\n".join(f"{op} {name!r}" for op, name in zip(step.operators, step.nodes, strict=True))
            for i, choice in enumerate(step.choices):
                why = "\n".join(filter(None, [step.fusion * (i == 0), f"{choice.strategy}: {choice.why}"]))
                start = [str(number), nodes] if i == 0 else ["", Text("or, by size", "muted")]
                rows.append([*start, "\n".join(choice.kernels), why])
        return Document(
            f"Plan for the {self.backend} back end: {len(self)} step{'s' * (len(self) != 1)}",
            self.inputs,
            Table(["step", "nodes", "kernels", "why"], rows) if rows else None,
            _listing("Evaluated ahead", self.ahead),
            _listing("Views, which need no kernel", self.views),
        )


def _listing(title: str, nodes: tuple[str, ...]) -> Text | None:
    rest = f" and {len(nodes) - _LISTED} more" if len(nodes) > _LISTED else ""
    return Text(f"{title}: {', '.join(nodes[:_LISTED])}{rest}.", "muted") if nodes else None


def _fusion(group: Group) -> str:
    """What was fused, and what kept the rest out."""
    head, lines = group.head, []
    if group.prologue:
        operators = " + ".join(node.op_type for node in group.prologue.nodes)
        lines.append(f"fused: {operators} is done on the input as it is loaded")
    if any(stage.work.node is not head.node for stage in group.stages) or group.before:
        kind = (
            "convolution" if isinstance(head, Convolve) else "pool" if isinstance(head, Pool) else "product"
        )
        if not isinstance(head, Product | Slide):
            lines.append("fused: each value's readers are in this kernel, so it stays in registers")
        elif any(isinstance(stage.work, Normalize) for layer in group.layers for stage in layer.stages):
            lines.append(f"fused: BN, in centred form, is the {kind}'s epilogue")
        else:
            lines.append(f"fused into the {kind}")
    if group.obstacle:
        lines.append(f"not an epilogue: {group.obstacle}")
    elif isinstance(head, Train) and not lines:
        lines.append("the batch's own statistics")
    return "\n".join(lines)
