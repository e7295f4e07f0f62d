"""Reduce the results of several towers: `pure` by our rules, and `builder` by those of RLlib."""

from rlmetrics._base.lazy import load_on_first_use

__getattr__, __dir__ = load_on_first_use(__name__)
