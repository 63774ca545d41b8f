"""Writes the figures of docs/performance.md. Each follows a comment that names its suites."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .report import COMPARISON, markdown_row

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_TABLE = re.compile(r"(<!-- suites: (.*) -->\n\n)(?:\|.*\n)*")
_SETTING = re.compile(r"(<!-- setting -->\n).*")


def suites_of(text: str) -> list[str]:
    return [name for _, names in _TABLE.findall(text) for name in names.split()]


def rewritten(text: str, setting: str, comparisons: Mapping[str, Sequence[Sequence[str]]]) -> str:
    """The page with every table replaced, so that no figure of another machine or day is left."""

    def table(found: re.Match[str]) -> str:
        rows = [row for name in found[2].split() for row in comparisons[name]]
        lines = map(markdown_row, (COMPARISON, ["---"] * len(COMPARISON), *rows))
        return found[1] + "".join(f"{line}\n" for line in lines)

    return _SETTING.sub(lambda found: found[1] + setting, _TABLE.sub(table, text))
