"""Communicators: one file for each back end, and the collective that all of rlmetrics uses."""

from rlmetrics._base.lazy import load_on_first_use

__getattr__, __dir__ = load_on_first_use(__name__)
