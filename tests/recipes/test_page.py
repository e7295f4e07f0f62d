import re

from tests.recipes.page import BLOCKS
from tests.support import ROOT


def test_every_recipe_is_run_by_a_test():
    paths = *ROOT.glob("tests/recipes/*.py"), *ROOT.glob("tests/jobs/recipe_*.py")
    sources = "".join(path.read_text("utf-8") for path in paths)
    tested = set(re.findall(r'\brecipe\(\s*"(.*?)"', sources))
    assert sorted(heading for heading, _ in BLOCKS) == sorted(tested)


def test_every_recipe_is_short():
    for heading, code in BLOCKS:
        glue = [line for line in code.splitlines() if not re.match("$|import |from ", line)]
        assert len(glue) <= 14, heading
