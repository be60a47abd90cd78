"""Turns templates into kernels, and a Program into one source text."""

import re
import textwrap
from collections.abc import Container, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from bnlab.codegen import helpers, opening, tidy
from bnlab.codegen.host import Host, c_double
from bnlab.codegen.program import Function, Program, Target, unique_names
from bnlab.dtypes import C_NAMES

TEMPLATES = Path(__file__).with_name("templates")

# A kernel that names one of these types gets its header, and on CUDA the toolkit's as well.
_HALVES = {"__half": "f16.h", "__nv_bfloat16": "bf16.h"}
_INCLUDES = {"f16.h": "cuda_fp16.h", "bf16.h": "cuda_bf16.h"}
_FIRST_HEADERS = ("scalar.h", "f16.h", "bf16.h", "vector.h", "pairs.h", "pack.h", "formulas.h")

# Each unit costs a start of the compiler, so a program with few kernels stays whole.
_SPLIT_FROM, _KERNELS_A_UNIT, _MOST_UNITS = 12, 3, 32


def _wrap_arguments(arguments: Iterable[str], indent: int = 4, room: int = 50) -> str:
    """A comma-separated list, on lines of its own if it is longer than `room`."""
    arguments = list(arguments)
    if len(line := ", ".join(arguments)) <= room:
        return line
    unbreakable = ", ".join(argument.replace(" ", "\0") for argument in arguments)
    lines = textwrap.wrap(unbreakable, 106 - indent, break_long_words=False, break_on_hyphens=False)
    return "".join(f"\n{' ' * indent}{line}" for line in lines).replace("\0", " ")


environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    bytecode_cache=jinja2.FileSystemBytecodeCache(),
)
environment.filters.update(c_type=C_NAMES.__getitem__, c_double=c_double, wrap_arguments=_wrap_arguments)


def template(path: str, /, **context: Any) -> str:
    return environment.get_template(path).render(context).strip("\n")


def function(path: str, name: str, /, *, headers: Iterable[str] = (), **context: Any) -> Function:
    """Render one kernel. The template sees `name`; scalar.h and the halves' headers are implied."""
    text = re.sub(r"(?m)^ +#pragma", "#pragma", template(path, name=name, **context))
    halves = [header for c_name, header in _HALVES.items() if c_name in text]
    text = tidy.without_unused_locals(text if halves else tidy.without_conversions(text))
    parameters = tuple(each.split()[-1] for each in context.get("parameters", ()))
    return Function(name, text, ("scalar.h", *halves, *headers), parameters=parameters)


def _headers(program: Program) -> list[str]:
    used = dict.fromkeys(["scalar.h", *(header for each in program.functions for header in each.headers)])
    return list(dict.fromkeys([*(header for header in _FIRST_HEADERS if header in used), *used]))


def includes(program: Program) -> str:
    """The #include lines, which must stay outside any namespace."""
    used = _headers(program) if program.target == "cuda" else []
    names = [_INCLUDES[header] for header in used if header in _INCLUDES]
    names += dict.fromkeys(name for each in program.functions for name in each.includes)
    return "\n".join(f"#include <{name}>" for name in names)


@cache
def _header(path: str, target: Target, halves: tuple[str, ...]) -> str:
    return template(path, target=target, halves=halves)


def definitions(program: Program, only: Container[Function] | None = None) -> str:
    """The reachable kernels, or `only` some, each under its unique name and after any body that it calls."""
    names = program.functions | unique_names(each.body for each in program.functions if each.body)
    texts: dict[Function, str] = {}
    for kernel in (each for each in program.functions if only is None or each in only):
        parts = (kernel.body, kernel) if kernel.body else (kernel,)
        renamed = [each for each in parts if names[each] != each.name]
        for part in parts:
            texts[part] = part.text
            for each in renamed:
                texts[part] = re.sub(rf"\b{each.name}(?=[(<])", names[each], texts[part])
    return "\n\n".join(texts.values())


def kernels(program: Program, host_code: str = "") -> str:
    """Every reachable kernel, after the helpers that the kernels or `host_code` use."""
    return _after_helpers(program, definitions(program), host_code)


def _after_helpers(program: Program, code: str, host_code: str = "") -> str:
    headers = _headers(program)
    halves = tuple(header for header in headers if header in _INCLUDES)
    library = [_header(path, program.target, halves) for path in headers]
    return "\n\n".join([*helpers.used_by(f"{code}\n{host_code}", library), code]).strip("\n")


def entry_point(program: Program, linkage: str = 'extern "C"') -> str:
    """`run(bound, inputs..., outputs..., reals...)` for a "cpp" program."""
    parameters = [
        "const Bound* bound",
        *(
            f"{'const ' * (each.role == 'input')}{C_NAMES[each.dtype]}* {each.name}"
            for each in program.inputs + program.outputs
        ),
        *(f"double {real.name}" for real in program.reals),
    ]
    return template("host.cpp", program=program, host=Host(program), parameters=parameters, linkage=linkage)


def source(program: Program, *, described: bool = False) -> str:
    """The text that a runtime compiles. For a reader it is `described`: it opens with what the model does.

    A runtime leaves that out, so that models with the same kernels share one entry in the compile cache.
    """
    title = f"// Generated by bnlab: {'CUDA C++' if program.target == 'cuda' else 'C++17'}."
    top = f"{title}\n{opening.describe(program)}" if described else title
    host_code = entry_point(program) if program.target == "cpp" else ""
    return "\n\n".join(filter(None, [top, includes(program), kernels(program, host_code), host_code])) + "\n"


def units(program: Program) -> list[str]:
    """A "cpp" program as translation units that compile side by side. The last has the entry point.

    The split doesn't depend on the cores, so neither do the cache's key and the machine code.
    """
    # Neighbours with the same headers can share the machine code of what those define.
    functions = sorted(program.functions, key=lambda each: each.headers)
    if len(functions) < _SPLIT_FROM:
        return [source(program)]
    size = max(_KERNELS_A_UNIT, -(-len(functions) // _MOST_UNITS))
    texts, declarations = [], []
    for start in range(0, len(functions), size):
        share = functions[start : start + size]
        code = definitions(program, share)
        for kernel in share:
            head = re.search(rf"(?m)^static ([^;{{\n]*void {program.functions[kernel]}\([^{{]*)", code)
            assert head, f"{kernel.name} is not declared as `Function` describes"
            linked = f'__attribute__((visibility("hidden"))) {head[1]}'
            code = code.replace(head[0], linked)
            declarations.append(f"{linked.rstrip()};")
        texts.append(_after_helpers(program, code))
    texts.append(_after_helpers(program, "\n\n".join([*declarations, entry_point(program)])))
    top = includes(program)
    return [f"{top}\n{text}\n" for text in texts]
