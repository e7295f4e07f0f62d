"""Metrics for RL trainers: the number you log is the one you would get in a single process.

The names in `__all__`, here and in `rlmetrics.testing`, are the public API. Submodules are not.
Each name loads at its first use, so the small functions come without the rest.
"""

from typing import TYPE_CHECKING

from rlmetrics._base import load_on_first_use

__version__ = "0.4.0"

__all__ = [
    "CSV",
    "DEFAULT_POLICY_ID",
    "JSONL",
    "LEARNER_INFO",
    "LEARNER_STATS_KEY",
    "Checkpoints",
    "Communicator",
    "Concat",
    "Console",
    "Ema",
    "Episodes",
    "Every",
    "EverySeconds",
    "JaxComm",
    "Last",
    "LearnerInfoBuilder",
    "Lifetime",
    "LocalComm",
    "Logger",
    "Max",
    "Mean",
    "Metrics",
    "Min",
    "Moments",
    "NanMoments",
    "Normalizer",
    "Partial",
    "PerWorker",
    "Quantiles",
    "Rate",
    "Reducer",
    "Rule",
    "Scaling",
    "Sink",
    "Stats",
    "Sum",
    "TensorBoard",
    "ThreadComm",
    "Timer",
    "TorchComm",
    "Tree",
    "Values",
    "Window",
    "__version__",
    "all_tower_reduce",
    "allgather_flat",
    "contains_multiple",
    "count_multiples",
    "flatten_lists",
    "flatten_tree",
    "nanmean",
    "nanmoments",
    "reduce_towers",
    "split_evenly",
    "standardize",
]

_EXPORTS = {
    "_base.arrays": ["Values"],
    "_engine.ledger": ["Partial"],
    "_engine.rules": ["Rule"],
    "comm.collective": ["allgather_flat", "flatten_lists"],
    "comm.jax": ["JaxComm"],
    "comm.protocol": ["Communicator", "LocalComm"],
    "comm.threads": ["ThreadComm"],
    "comm.torch": ["TorchComm"],
    "intervals": ["Every", "EverySeconds", "contains_multiple", "count_multiples", "split_evenly"],
    "metrics": ["Metrics", "Timer"],
    "moments": ["Moments", "NanMoments", "nanmean", "nanmoments", "standardize"],
    "reducers.base": ["Reducer"],
    "reducers.basic": ["Max", "Mean", "Min", "Stats", "Sum"],
    "reducers.concat": ["Concat"],
    "reducers.quantiles": ["Quantiles"],
    "reducers.recent": ["Last", "Window"],
    "reducers.standing": ["Ema", "Lifetime", "Rate"],
    "reducers.workers": ["PerWorker"],
    "sinks._rows": ["Sink"],
    "sinks.console": ["Console"],
    "sinks.csv": ["CSV"],
    "sinks.jsonl": ["JSONL"],
    "sinks.tensorboard": ["TensorBoard"],
    "towers.builder": [
        "DEFAULT_POLICY_ID",
        "LEARNER_INFO",
        "LEARNER_STATS_KEY",
        "LearnerInfoBuilder",
    ],
    "towers.leaf": ["all_tower_reduce"],
    "towers.pure": ["reduce_towers"],
    "training.checkpoints": ["Checkpoints"],
    "training.episodes": ["Episodes"],
    "training.logger": ["Logger"],
    "training.normalizer": ["Normalizer", "Scaling"],
    "trees": ["Tree", "flatten_tree"],
}

if TYPE_CHECKING:  # Type checkers see plain imports, and so still report a misspelled name.
    from rlmetrics._base.arrays import Values
    from rlmetrics._engine.ledger import Partial
    from rlmetrics._engine.rules import Rule
    from rlmetrics.comm.collective import allgather_flat, flatten_lists
    from rlmetrics.comm.jax import JaxComm
    from rlmetrics.comm.protocol import Communicator, LocalComm
    from rlmetrics.comm.threads import ThreadComm
    from rlmetrics.comm.torch import TorchComm
    from rlmetrics.intervals import (
        Every,
        EverySeconds,
        contains_multiple,
        count_multiples,
        split_evenly,
    )
    from rlmetrics.metrics import Metrics, Timer
    from rlmetrics.moments import Moments, NanMoments, nanmean, nanmoments, standardize
    from rlmetrics.reducers.base import Reducer
    from rlmetrics.reducers.basic import Max, Mean, Min, Stats, Sum
    from rlmetrics.reducers.concat import Concat
    from rlmetrics.reducers.quantiles import Quantiles
    from rlmetrics.reducers.recent import Last, Window
    from rlmetrics.reducers.standing import Ema, Lifetime, Rate
    from rlmetrics.reducers.workers import PerWorker
    from rlmetrics.sinks._rows import Sink
    from rlmetrics.sinks.console import Console
    from rlmetrics.sinks.csv import CSV
    from rlmetrics.sinks.jsonl import JSONL
    from rlmetrics.sinks.tensorboard import TensorBoard
    from rlmetrics.towers.builder import (
        DEFAULT_POLICY_ID,
        LEARNER_INFO,
        LEARNER_STATS_KEY,
        LearnerInfoBuilder,
    )
    from rlmetrics.towers.leaf import all_tower_reduce
    from rlmetrics.towers.pure import reduce_towers
    from rlmetrics.training.checkpoints import Checkpoints
    from rlmetrics.training.episodes import Episodes
    from rlmetrics.training.logger import Logger
    from rlmetrics.training.normalizer import Normalizer, Scaling
    from rlmetrics.trees import Tree, flatten_tree
else:
    __getattr__, __dir__ = load_on_first_use(__name__, _EXPORTS)
