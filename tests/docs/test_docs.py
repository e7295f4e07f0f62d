"""The code in the README and in docs/ runs, and their links lead somewhere."""

import doctest
import re

import pytest

from tests.support import ROOT, need_installed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


# A recipe needs a trainer around it, which it gets in tests/recipes.
RUNNABLE = [page for page in PAGES if blocks(page) and page.name != "recipes.md"]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    need_installed("gymnasium")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, f"<{page.name}>", "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
            names = test.globs
    for name, value in names.items():
        if name.startswith("test_"):
            value()


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(#[^)]*)?\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor[1:] in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]
