"""The few edits that make CUDA text into C++. Each keeps every line where it was."""

import re
from collections.abc import Iterable, Iterator

from bnlab.errors import CompileError

Edit = tuple[int, int, str]  # a start, an end, and the text that replaces what lies between

FILE = "kernel.cu"
HALF_HEADERS = ("cuda_fp16.h", "cuda_bf16.h")

_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]*)[>"]', re.MULTILINE)
_ATTRIBUTE = re.compile(r"\b(?:__launch_bounds__|__align__|alignas|__attribute__)\s*\(")
_LACKING = {
    "inline PTX": r"(?:asm|__asm__|__asm)\b",
    "cooperative groups": r"cooperative_groups\b",
    "tensor cores": r"(?:nvcuda|wmma)\b",
    "CUB, Thrust or libcu++": r"(?:cub|thrust|cuda)(?=::)",
    "textures or surfaces": r"(?:(?:tex|surf)[123]D\w*(?=\s*[<(])|cuda(?:Texture|Surface)Object_t)",
    "asynchronous copies": r"(?:__pipeline_\w+|memcpy_async)",
    "clusters": r"__cluster\w+",
    "allocation in a kernel": r"(?:malloc(?=\s*\()|new(?=\s+\w))",
    "the GPU's clock": r"clock(?:64)?(?=\s*\()",
    "warps in lockstep: use the _sync functions with a mask": (
        r"(?:__activemask|__shfl(?:_up|_down|_xor)?|__ballot|__any|__all)(?=\s*\()"
    ),
    "warp reductions: use __shfl_down_sync": r"__reduce_\w+_sync",
    "8-bit floats": r"__nv_fp8\w+",
    "managed memory": r"__managed__",
}
_LACKS = re.compile(r"\b(?:" + "|".join(f"({pattern})" for pattern in _LACKING.values()) + r")|(<<<)")
# The emulator is an sm_75, so the compiler skips these, and they may use what it lacks.
_FOR_NEWER_GPUS = re.compile(r"#\s*if\s+__CUDA_ARCH__\s*>=\s*(?:[89]\d\d|\d{4})\s*\n[^#]*")


def code_of(source: str) -> str:
    """`source` with its comments and strings blanked, character for character."""
    return _NOT_CODE.sub(lambda match: blank(match[0]), source)


def includes(source: str) -> list[re.Match[str]]:
    code = code_of(source)
    return [match for match in INCLUDE.finditer(source) if "#" in code[match.start() : match.end()]]


def kernels(source: str) -> dict[str, list[str]]:
    """Each __global__ function's name, and the names of its parameters."""
    code = without_attributes(code_of(source))
    found = {}
    for match in re.finditer(r"\b__global__\b[\w\s]*?(\w+)\s*\(", code):
        inside = code[match.end() : closing(code, match.end())]
        found[match[1]] = [
            declared(part)[0] for _, part in declarators(inside) if part.strip() not in ("", "void")
        ]
    return found


def translate(source: str) -> str:
    code = code_of(source)
    if match := _LACKS.search(_FOR_NEWER_GPUS.sub(lambda match: blank(match[0]), code)):
        feature = [*_LACKING, "launches from inside the source"][(match.lastindex or 0) - 1]
        raise _refusal(source, match.start(), match[0], feature)
    edits = [*_shared_variables(code), *_launch_bounds(code)]
    for match in includes(source):
        if match[1] not in HALF_HEADERS:
            raise _refusal(source, match.start(), match[1], "this header")
        edits.append((match.start(), match.end(), ""))
    return edited(source, edits)


def edited(source: str, edits: Iterable[Edit]) -> str:
    for start, end, text in sorted(edits, reverse=True):
        source = source[:start] + text + source[end:]
    return source


def _refusal(source: str, position: int, name: str, feature: str) -> CompileError:
    line = source.count("\n", 0, position) + 1
    return CompileError(
        f"{FILE}:{line}: `{name}`: the emulator does not support {feature}. "
        'Do without it, or run on a GPU with backend="cuda".'
    )


def _shared_variables(code: str) -> Iterator[Edit]:
    """`__shared__ float a[8];` becomes `typedef float EMU_VAR(a)[8]; EMU_STATIC(a);` (see native/cuda.h)."""
    specifier = r"\b(?:extern|static|volatile|__device__)\s+|\b(?:__align__|alignas)\s*\([^;\n]*?\)\s*"
    for match in re.finditer(rf"(?:{specifier})*\b__shared__\b", code):
        start = match.start()
        logical_line = re.split(r"(?<!\\)\n", code[:start])[-1]
        ends = r";|(?<!\\)\n|\Z" if logical_line.lstrip().startswith("#") else r";|\Z"
        end = next(
            at for stop in re.compile(ends).finditer(code, start)
            if code.count("{", start, at := stop.start()) <= code.count("}", start, at)
        )  # fmt: skip
        text = without_attributes(code[start:end])
        dynamic = re.search(r"\bextern\b", text)
        # Either kind is given more alignment than any type asks for.
        text = re.sub(r"\b(?:extern|static|__device__|__shared__)\b", "", text)
        follow = ""
        for offset, part in reversed(list(declarators(text))):
            name, at = declared(part)
            if not name or "=" in re.sub(r"\[.*\]|<.*>", "", part):
                raise _refusal(
                    code, start, "__shared__", "this form of declaration (CUDA allows no initial value)"
                )
            text = f"{text[: offset + at]}EMU_VAR({name}){text[offset + at + len(name) :]}"
            follow += f"; EMU_{'DYNAMIC' if dynamic else 'STATIC'}({name})"
        yield start, end, f"typedef {text}{follow}"


def _launch_bounds(code: str) -> Iterator[Edit]:
    for match in re.finditer(r"\b__launch_bounds__\s*\(", code):
        end = closing(code, match.end())
        if body := re.compile(r"[^;{#]*\{").match(code, end):
            bounds = " ".join(code[match.end() : end].replace("\\\n", "").split())
            yield body.end(), body.end(), f"emu::launch_bounds({bounds});"


def blank(text: str) -> str:
    return re.sub(r"\\\n|[^\n]", lambda match: match[0] if len(match[0]) == 2 else " ", text)


def without_attributes(code: str) -> str:
    while match := _ATTRIBUTE.search(code):
        end = closing(code, match.end()) + 1
        code = code[: match.start()] + blank(code[match.start() : end]) + code[end:]
    return code


def closing(code: str, position: int, pair: str = "()") -> int:
    """Where the bracket that is open at `position` closes."""
    depth = 1
    for match in re.compile(f"[{pair}]").finditer(code, position):
        depth += 1 if match[0] == pair[0] else -1
        if not depth:
            return match.start()
    return len(code)


def _outline(text: str) -> str:
    """`text` with what lies in brackets blanked."""
    for pair in (r"\{[^{}]*\}", r"\[[^\[\]]*\]", r"<[^<>]*>"):
        while (shorter := re.sub(pair, lambda match: " " * len(match[0]), text)) != text:
            text = shorter
    return text


def declarators(text: str) -> Iterator[tuple[int, str]]:
    """The comma-separated parts of a declaration, each with its offset."""
    for match in re.finditer(r"[^,]+", _outline(text)):
        yield match.start(), text[match.start() : match.end()]


def declared(declarator: str) -> tuple[str, int]:
    """The name that a declarator introduces, and its offset."""
    match = re.search(r"([A-Za-z_]\w*)[\s\\)]*$", _outline(declarator).partition("=")[0])
    return (match[1], match.start()) if match else ("", 0)
