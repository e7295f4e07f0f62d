"""What a training loop wraps around the core."""

from rlmetrics._base.lazy import load_on_first_use

__getattr__, __dir__ = load_on_first_use(__name__)
