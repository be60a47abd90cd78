"""Takes out of a kernel's text what its template needs only for other types or other models."""

import re

from bnlab.codegen.helpers import identifiers

_ELEMENT = r"\w+(?:\[(?:[^][]|\[[^][]*\])*\]|\.\w+)*"  # such as x_in[u].at[k]
_OPTIONAL = re.compile(r"using (\w+) \[\[maybe_unused\]\] =|\[\[maybe_unused\]\] const[\w *]* (\w+) =")


def without_conversions(text: str) -> str:
    """For a kernel with no 16-bit type, where `widen` does nothing and `narrow` what an assignment does."""
    text = re.sub(rf"\bwiden\(({_ELEMENT})\)", r"\1", text)
    return re.sub(r"(?m)= narrow<\w+>\(([^;]*)\);$", r"= \1;", text)


def without_unused_locals(text: str) -> str:
    """Drops the line of each [[maybe_unused]] name that nothing uses, and the mark of one that is used."""
    if "[[maybe_unused]]" not in text:
        return text
    lines, words = text.split("\n"), identifiers(text)
    matches = (
        (i, _OPTIONAL.match(line.lstrip())) for i, line in enumerate(lines) if "[[maybe_unused]]" in line
    )
    optional = {i: match[1] or match[2] for i, match in matches if match}
    for i, name in reversed(optional.items()):  # backwards, since one may be used only by a later one
        declarations = list(optional.values()).count(name)
        if words.count(name) <= declarations:
            for word in identifiers(lines.pop(i)):
                if word != name:
                    words.remove(word)
        elif declarations == 1:  # of several, in scopes of their own, some may still be unused
            lines[i] = lines[i].replace("[[maybe_unused]] ", "")
    return "\n".join(lines)
