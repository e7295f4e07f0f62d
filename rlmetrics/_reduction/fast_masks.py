"""Accelerator: where a call must be copied anyway, copy only the values that its mask selects."""

from rlmetrics._base.weights import Weights, spread
from rlmetrics._engine.rules import NUMBER
from rlmetrics._reduction.calls import Call


def selected(call: Call) -> Call | None:
    """The call with new flat arrays and no weight, or None if it has no mask or needs shapes."""
    if not (isinstance(call.weight, Weights) and call.weight.is_mask):
        return None
    mask = Weights(call.weight.array.astype(bool, copy=False), is_mask=True)
    values = []
    for leaf, value in zip(call.leaves, call.values):
        if not leaf.rule.is_simple:
            return None
        values.append(value[spread(mask, value)] if leaf.kind == NUMBER else value)
    return Call(call.leaves, values, call.special, None, call.step)
