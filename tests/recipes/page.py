"""The code of docs/recipes.md, by the heading above it."""

import re
import sys
from pathlib import Path

import numpy as np

import rlmetrics as rlm
from tests.support import ROOT, need, run
from tests.support.logs import read_csv

PAGE = (ROOT / "docs/recipes.md").read_text("utf-8")
_SECTIONS = re.split(r"^##+ (.*)\n", PAGE, flags=re.M)
BLOCKS = [
    (heading, code)
    for heading, text in zip(_SECTIONS[1::2], _SECTIONS[2::2])
    for code in re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)
]


def recipe(heading, **given):
    """Run a recipe with the names that it takes from the user's program, and return all names."""
    names = {"__name__": "__main__", "rlm": rlm, "np": np, **given}
    code = dict(BLOCKS)[heading]
    if "torch." in code:
        names["torch"] = need("torch")
    exec(compile(code, f"<{heading}>", "exec"), names)
    return names


def logged(folder, name="run/progress.csv"):
    """The rows of a CSV of numbers, without their empty cells."""
    rows = read_csv(folder / name)
    return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]


def job(name, *arguments, **settings):
    """Run one of the scripts of tests/jobs in the current folder, and return what it printed."""
    here = Path.cwd()
    env = {"PYTHONPATH": str(ROOT), "HOME": str(here), **settings}
    script = "-m", f"tests.jobs.recipe_{name}"
    return run(sys.executable, *script, *arguments, cwd=here, env=env, timeout=300)
