"""Imports point down the tiers, and a program loads only the tiers that it uses."""

import ast
import graphlib
import sys

import pytest

import rlmetrics as rlm
from tests.support import ROOT, run

TIERS = [
    {"_base"},
    {"moments", "intervals", "comm", "trees"},
    {"_engine", "reducers", "towers"},
    {"metrics"},
    {"training", "sinks", "testing"},
]
TIER_OF = {part: tier for tier, parts in enumerate(TIERS) for part in parts}
PACKAGE = ROOT / "rlmetrics"


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {name_of(path): path for path in sorted(PACKAGE.rglob("*.py"))}


def imports_in(source):
    """Each module that it imports, also inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports must be absolute."
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in SOURCES else node.module


IMPORTS = {
    name: set(imports_in(path.read_text(encoding="utf-8")))
    for name, path in SOURCES.items()
    if name != "rlmetrics"  # It only lists the public names.
}
OWN_IMPORTS = {name: imports & SOURCES.keys() for name, imports in IMPORTS.items()}


def part_of(module):
    """The folder, or the file at the top of the package."""
    return module.split(".")[1]


def test_no_import_points_up():
    for module, imports in OWN_IMPORTS.items():
        assert "rlmetrics" not in imports, module
        for other in imports:
            assert TIER_OF[part_of(other)] <= TIER_OF[part_of(module)], f"{module} imports {other}"


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_circle_of_files_or_of_folders():
    folders = {}
    for module, imports in OWN_IMPORTS.items():
        part = part_of(module)
        folders.setdefault(part, set()).update(set(map(part_of, imports)) - {part})
    assert circle_in(OWN_IMPORTS) is None
    assert circle_in(folders) is None


def test_these_checks_see_hidden_imports_and_circles():
    source = "def f():\n from rlmetrics import metrics\nif TYPE_CHECKING:\n import rlmetrics.trees"
    assert set(imports_in(source)) == {"rlmetrics.metrics", "rlmetrics.trees"}
    assert circle_in({**OWN_IMPORTS, "rlmetrics._base.checks": {"rlmetrics._base.arrays"}})


def test_only_the_top_tier_touches_files():
    for module, imports in IMPORTS.items():
        if part_of(module) not in TIERS[-1]:
            assert not imports & {"pathlib", "shutil", "socket", "tempfile"}, module


def loaded_by(code):
    """The parts of the package, and the other packages, that a new process loads for `code`."""
    program = f"import sys, rlmetrics as rlm; {code}; print(*sys.modules)"
    modules = run(sys.executable, "-c", program).split()
    own = {module for module in modules if module.startswith("rlmetrics.")}
    return set(map(part_of, own)), set(modules)


def test_importing_the_package_loads_next_to_nothing():
    parts, modules = loaded_by("dir(rlm)")
    assert parts == {"_base"}
    assert not modules & {"numpy", "tree"}


@pytest.mark.parametrize(
    "code",
    [
        "rlm.nanmoments([1, 2], weight=[1, 0]); rlm.nanmean([1]); rlm.standardize([1, 2])",
        "rlm.allgather_flat([1], rlm.LocalComm())",
        "rlm.contains_multiple(990, 1010, 1000); rlm.Every(5)(7)",
    ],
)
def test_the_three_small_things_load_only_the_core(code):
    parts, modules = loaded_by(code)
    assert parts <= TIERS[0] | TIERS[1]
    assert not modules & {"tree", "rlmetrics._base.torch_tensors", "rlmetrics._base.jax_arrays"}


def test_reduce_towers_loads_no_metrics_no_lock_and_no_file_code():
    parts, modules = loaded_by("rlm.reduce_towers([{'loss': 1.0}])")
    assert "towers" in parts
    assert parts <= TIERS[0] | TIERS[1] | TIERS[2]
    assert not modules & {"tree", "rlmetrics.comm.threads"}


def test_names_that_load_late_work_like_any_others():
    assert set(rlm.__all__) <= set(dir(rlm))
    loaded_by("from rlmetrics import *; Metrics, Rule")
    with pytest.raises(AttributeError, match="Metric"):
        rlm.Metric  # noqa: B018
