"""Find the adapter for an array's type, and load it when the first such array is seen."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rlmetrics._base.adapter import Framework


def _find(cls: type) -> Framework | None:
    # Nothing is imported to find out: whoever has an array has imported its framework already.
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "Tensor") and issubclass(cls, torch.Tensor):
        from rlmetrics._base import torch_tensors

        return torch_tensors
    if cls.__name__ == "ArrayImpl" and "jax" in sys.modules:
        from rlmetrics._base import jax_arrays

        return jax_arrays
    return None


framework_of: Callable[[type], Framework | None] = functools.lru_cache(maxsize=256)(_find)


def is_remote(value: Any) -> bool:
    """Whether it is an array that is global, on a device, or not yet computed."""
    framework = framework_of(type(value))
    return framework is not None and framework.is_remote(value)
