"""The package as a whole: its names, their docs and what importing it needs."""

import doctest
import inspect
import re
import sys

import pytest

import rlmetrics as rlm
from rlmetrics import testing
from tests.support import ROOT, run

SOURCES = sorted((ROOT / "rlmetrics").rglob("*.py"))

# Every name here is kept for good. Add to this list, and never take from it.
PUBLIC = """
    CSV Checkpoints Communicator Concat Console DEFAULT_POLICY_ID Ema Episodes Every EverySeconds
    JSONL JaxComm LEARNER_INFO LEARNER_STATS_KEY Last LearnerInfoBuilder Lifetime LocalComm Logger
    Max Mean Metrics Min Moments Normalizer Partial Quantiles Rate Reducer Stats Sum TensorBoard
    ThreadComm TorchComm Window all_tower_reduce allgather_flat contains_multiple count_multiples
    flatten_lists flatten_tree nanmean nanmoments reduce_towers split_evenly standardize
    check_communicator check_reducer metric_trees run_ranks shards __version__ Sink
    NanMoments Rule Scaling Timer Tree Values check_split PerWorker
"""

# Stored pickles name these modules, so they stay where they are. Any other module is private.
RELEASED_MODULES = """
    comm/collective comm/jax comm/protocol comm/threads comm/torch intervals metrics moments
    reducers/base reducers/basic reducers/concat reducers/quantiles reducers/recent
    reducers/standing reducers/workers
    sinks/console sinks/csv sinks/jsonl sinks/tensorboard testing/laws
    testing/ranks testing/strategies towers/builder towers/leaf towers/pure training/checkpoints
    training/episodes training/logger training/normalizer trees
"""
MODULES = [
    path.relative_to(ROOT / "rlmetrics").with_suffix("")
    for path in SOURCES
    if path.stem != "__init__"
]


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


def is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def public_functions():
    for name in PUBLIC.split():
        value = getattr(rlm, name, None) or getattr(testing, name)
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value) and not issubclass(value, tuple) and name != "Sink":
            yield name, value
            for member, method in inspect.getmembers(value, is_method):
                if member[0] != "_" or member == "__call__":
                    yield f"{name}.{member}", method


@pytest.mark.parametrize(
    ("name", "function"),
    [pytest.param(*pair, id=pair[0]) for pair in public_functions()],
)
def test_help_is_short_and_names_each_argument_and_has_an_example(name, function):
    signature = inspect.signature(function)
    text = inspect.getdoc(function)
    assert len(str(signature)) < 300
    assert ">>>" in text
    for argument in signature.parameters:
        if argument not in ("self", "args", "kwargs") and argument[0] != "_":
            assert re.search(rf"^ +\**{argument}:", text, re.MULTILINE), argument


def test_a_module_is_private_by_its_path_unless_it_was_released():
    public = [path for path in MODULES if not any(part[0] == "_" for part in path.parts)]
    assert sorted(path.as_posix() for path in public) == sorted(RELEASED_MODULES.split())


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
