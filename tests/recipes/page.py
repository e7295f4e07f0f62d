"""The code of docs/recipes.md, by the heading above it."""

import csv
import re

import numpy as np

import rlmetrics as rlm
from tests.support import ROOT

_SECTIONS = re.split(r"^##+ (.*)\n", (ROOT / "docs/recipes.md").read_text("utf-8"), flags=re.M)
BLOCKS = [
    (heading, code)
    for heading, text in zip(_SECTIONS[1::2], _SECTIONS[2::2])
    for code in re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)
]


def recipe(heading, **given):
    """Run a recipe with the names that it takes from the user's program, and return all names."""
    names = {"__name__": "__main__", "rlm": rlm, "np": np, **given}
    exec(compile(dict(BLOCKS)[heading], f"<{heading}>", "exec"), names)
    return names


def logged(folder):
    """The rows of the CSV that the recipes write, without their empty cells."""
    with open(folder / "run/progress.csv", newline="") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
