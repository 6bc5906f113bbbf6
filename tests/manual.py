"""Reads the manual's tables, and finds promtool."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]


def sections(page):
    """The text under each second-level heading."""
    parts = re.split(r"^## (.+)\n", (PROJECT / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def table(page, heading):
    """The cells of each row below the header, without backticks."""
    rows = [line for line in sections(page)[heading].splitlines() if line.startswith("|")][2:]
    return [[cell.strip() for cell in row.replace("`", "").split("|")[1:-1]] for row in rows]


def promtool():
    found = shutil.which("promtool") or shutil.which("promtool", path=Path(sys.executable).parent)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs promtool: run scripts/setup")
    return found
