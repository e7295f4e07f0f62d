"""The package as a whole: its names, its layers and what importing it costs."""

import ast
import doctest
import inspect
import re
import sys

import pytest

import rlmetrics as rlm
from rlmetrics import testing
from tests.support import ROOT, run

LAYERS = [
    {"_base", "comm", "intervals", "moments", "trees"},
    {"_reduction", "_stateful", "metrics", "reducers", "towers"},
    {"sinks", "training"},
    {"testing", "__init__"},
]
LAYER_OF = {name: level for level, names in enumerate(LAYERS) for name in names}
SOURCES = sorted((ROOT / "rlmetrics").rglob("*.py"))

# Every name here is kept for good. Add to this list, and never take from it.
PUBLIC = """
    CSV Checkpoints Communicator Concat Console DEFAULT_POLICY_ID Ema Episodes Every EverySeconds
    JSONL JaxComm LEARNER_INFO LEARNER_STATS_KEY Last LearnerInfoBuilder Lifetime LocalComm Logger
    Max Mean Metrics Min Moments Normalizer Partial Quantiles Rate Reducer Scaling Stats Sum
    TensorBoard NanMoments Values
    ThreadComm TorchComm Window all_tower_reduce allgather_flat contains_multiple count_multiples
    flatten_lists flatten_tree nanmean nanmoments reduce_towers split_evenly standardize
    Tree check_split
    check_communicator check_reducer metric_trees run_ranks shards __version__ Sink
"""

# Stored pickles name these modules, so they stay where they are. Any other module is private.
RELEASED_MODULES = """
    comm/collective comm/jax comm/protocol comm/threads comm/torch intervals metrics moments
    reducers/base reducers/basic reducers/concat reducers/quantiles reducers/recent
    reducers/standing sinks/console sinks/csv sinks/jsonl sinks/tensorboard testing/laws
    testing/ranks testing/strategies towers/builder towers/leaf towers/pure training/checkpoints
    training/episodes training/logger training/normalizer trees
"""
MODULES = [
    path.relative_to(ROOT / "rlmetrics").with_suffix("")
    for path in SOURCES
    if path.stem != "__init__"
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    for path in SOURCES:
        level = LAYER_OF[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for name in imports_of(path):
            package, _, rest = name.partition(".")
            if package == "rlmetrics":
                assert LAYER_OF[rest.partition(".")[0]] <= level, f"{path} imports {name}"
            elif level < 2 and path.name != "files.py":
                assert package not in ("pathlib", "io", "shutil", "socket"), f"{path} does I/O"


def test_the_public_names_are_the_promised_ones_and_all_are_documented():
    assert sorted(rlm.__all__ + testing.__all__) == sorted(PUBLIC.split())
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in PUBLIC.split():
        value = getattr(rlm, name, None) or getattr(testing, name)
        assert isinstance(value, str) or value.__doc__, name
        members = dir(value) if inspect.isclass(value) else []
        members = getattr(value, "_fields", members)  # Not the methods of every tuple.
        for word in (name, *(member for member in members if member[0] != "_")):
            assert re.search(rf"`[\w.]*\b{word}\b", reference), f"{name}: {word}"


def test_every_public_class_and_function_has_an_example():
    values = {name: getattr(rlm, name, None) or getattr(testing, name) for name in PUBLIC.split()}
    examples = doctest.DocTestParser().get_examples
    assert not [name for name, v in values.items() if callable(v) and not examples(v.__doc__)]


def test_a_module_is_private_by_its_path_unless_it_was_released():
    public = [path for path in MODULES if not any(part[0] == "_" for part in path.parts)]
    assert sorted(path.as_posix() for path in public) == sorted(RELEASED_MODULES.split())


def test_no_two_modules_share_a_name():
    names = [path.name.lstrip("_") for path in MODULES]
    assert not {name for name in names if names.count(name) > 1}


def test_importing_needs_no_optional_dependency():
    code = "import sys, rlmetrics, rlmetrics.testing; print(*sys.modules)"
    heavy = {"torch", "jax", "mpi4py", "ray", "gymnasium", "tensorboard", "hypothesis"}
    assert not heavy & set(run(sys.executable, "-c", code).split())


@pytest.mark.parametrize(
    ("package", "build", "extra"),
    [
        ("torch", rlm.TorchComm, "torch"),
        ("jax", rlm.JaxComm, "jax"),
        ("tensorboard", lambda: rlm.TensorBoard("unused"), "tensorboard"),
        ("hypothesis", testing.metric_trees, "testing"),
    ],
)
def test_a_missing_dependency_names_its_extra(monkeypatch, package, build, extra):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"rlmetrics\[{extra}\]"):
        build()
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
