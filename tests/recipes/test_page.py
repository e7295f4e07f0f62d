import re
from pathlib import Path

from tests.recipes.page import BLOCKS

LONGER = {"Stable-Baselines3": 30, "Lightning": 32}


def test_every_recipe_is_run_by_a_test():
    sources = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("*.py"))
    tested = set(re.findall(r'\brecipe\(\s*"(.*?)"', sources))
    assert sorted(heading for heading, _ in BLOCKS) == sorted(tested)


def test_every_recipe_is_short():
    for heading, code in BLOCKS:
        glue = [line for line in code.splitlines() if not re.match("$|import |from ", line)]
        assert len(glue) <= LONGER.get(heading, 14), heading
