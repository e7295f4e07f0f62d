"""Law checks and Hypothesis strategies, for tests of code that builds on rlmetrics."""

from rlmetrics.testing.laws import check_communicator, check_reducer
from rlmetrics.testing.ranks import run_ranks
from rlmetrics.testing.strategies import metric_trees, shards

__all__ = ["check_communicator", "check_reducer", "metric_trees", "run_ranks", "shards"]
