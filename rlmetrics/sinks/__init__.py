"""Sinks: callables that take a row and a step, one file for each format."""

from rlmetrics._base.lazy import load_on_first_use

__getattr__, __dir__ = load_on_first_use(__name__)
