"""Displays of plain data, for terminals and notebooks. A leaf: it knows nothing of kernels or models."""

from bnlab.show.blocks import Block, Code, Heading, Table, Text, verdict
from bnlab.show.document import Displayable, Document, Report, jsonable
from bnlab.show.style import COLORS, FAIL, MUTED, PASS, figure, use_style

__all__ = [
    "COLORS",
    "FAIL",
    "MUTED",
    "PASS",
    "Block",
    "Code",
    "Displayable",
    "Document",
    "Heading",
    "Report",
    "Table",
    "Text",
    "figure",
    "jsonable",
    "use_style",
    "verdict",
]
