"""Reducers: how the values under one key become one result."""

from rlmetrics._base.lazy import load_on_first_use

__getattr__, __dir__ = load_on_first_use(__name__)
