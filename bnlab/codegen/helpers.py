"""Picks, from the header templates, the declarations that some code uses.

A header is a list of top-level declarations. A comment belongs to the declaration right under it. What
declares nothing, such as a pragma or a comment before a blank line, stays if any of its header does.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

_COMMENT = re.compile(r"//.*|/\*.*?\*/")
_WORD = re.compile(r"[A-Za-z_]\w*")
_NOT_THE_NAME = re.compile(
    r"template <[^>]*>|alignas\((?:[^()]|\([^()]*\))*\)|__attribute__\(\(.*?\)\)+|\[\[\w+\]\]"
)
# A macro, a type, an operator (which goes with the type that it returns), or a function or constant.
_NAME = re.compile(r"#define (\w+)|struct +(\w+)|(\w+)(?:<\w+>)? operator|(\w+) *[(=;]")


@dataclass(frozen=True, eq=False)
class Declaration:
    """Overloads and specialisations share a `name`. Blank lines part a header into paragraphs."""

    name: str | None
    text: str
    uses: frozenset[str]
    paragraph: int


def identifiers(code: str) -> list[str]:
    return _WORD.findall(_COMMENT.sub("", code))


def used_by(code: str, headers: Sequence[str]) -> list[str]:
    """The paragraphs of `headers`, cut down to what `code` uses, directly or through other declarations."""
    parsed = [_parse(header) for header in headers]
    declared = defaultdict(list)
    for declaration in (each for header in parsed for each in header):
        declared[declaration.name].append(declaration)
    used: set[str] = set()
    wanted = set(identifiers(code))
    while wanted:
        used |= wanted
        wanted = {word for name in wanted for each in declared.get(name, ()) for word in each.uses} - used

    paragraphs = defaultdict(list)
    for index, header in enumerate(parsed):
        if any(each.name in used for each in header):
            for each in header:
                if each.name is None or each.name in used:
                    paragraphs[index, each.paragraph].append(each.text)
    return ["\n".join(texts) for texts in paragraphs.values()]


@cache
def _parse(header: str) -> tuple[Declaration, ...]:
    return tuple(_declarations(header))


def _declarations(header: str) -> Iterator[Declaration]:
    lines: list[str] = []
    code, depth, paragraph = "", 0, 0  # depth counts open braces and #ifs
    for line in [*header.splitlines(), ""]:
        if not line and not code:
            if lines:
                yield Declaration(None, "\n".join(lines), frozenset(), paragraph)
            lines, paragraph = [], paragraph + 1
            continue
        lines.append(line)
        statement = _COMMENT.sub("", line).strip()
        code += f" {statement}" if statement else ""
        depth += statement.count("{") - statement.count("}")
        depth += statement.startswith("#if") - statement.startswith("#endif")
        if depth == 0 and (statement.endswith((";", "}")) or statement.startswith("#")):
            match = _NAME.search(_NOT_THE_NAME.sub("", code))
            name = match and next(filter(None, match.groups()))
            yield Declaration(name, "\n".join(lines), frozenset(_WORD.findall(code)), paragraph)
            lines, code = [], ""
