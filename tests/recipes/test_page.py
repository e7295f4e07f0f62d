import re

from tests.recipes.page import BLOCKS, PAGE
from tests.support import ROOT

LONGER = {"Stable-Baselines3": 30, "Lightning": 40}


def test_every_recipe_is_run_by_a_test():
    paths = *ROOT.glob("tests/recipes/*.py"), *ROOT.glob("tests/jobs/recipe_*.py")
    sources = "".join(path.read_text("utf-8") for path in paths)
    tested = set(re.findall(r'\brecipe\(\s*"(.*?)"', sources))
    assert sorted(heading for heading, _ in BLOCKS) == sorted(tested)


def test_every_recipe_is_short():
    for heading, code in BLOCKS:
        glue = [line for line in code.splitlines() if not re.match("$|import |from ", line)]
        assert len(glue) <= LONGER.get(heading, 14), heading


def test_the_table_of_contents_has_every_recipe():
    contents = PAGE.partition("\n## ")[0]
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading, _ in BLOCKS}
    assert set(re.findall(r"\]\(#(.*?)\)", contents)) == anchors
