"""Checks and Hypothesis strategies, for tests of code that builds on rlmetrics.

Each name loads at its first use. Only the strategies need Hypothesis.
"""

from typing import TYPE_CHECKING

from rlmetrics._base import load_on_first_use

__all__ = [
    "check_communicator",
    "check_reducer",
    "check_split",
    "metric_trees",
    "run_ranks",
    "shards",
]

_EXPORTS = {
    "_splits": ["check_split"],
    "laws": ["check_communicator", "check_reducer"],
    "ranks": ["run_ranks"],
    "strategies": ["metric_trees", "shards"],
}

if TYPE_CHECKING:  # Type checkers see plain imports, and so still report a misspelled name.
    from rlmetrics.testing._splits import check_split
    from rlmetrics.testing.laws import check_communicator, check_reducer
    from rlmetrics.testing.ranks import run_ranks
    from rlmetrics.testing.strategies import metric_trees, shards
else:
    __getattr__, __dir__ = load_on_first_use(__name__, _EXPORTS)
