"""Calls whose arrays are still on a device. They hold their places on the tape until it is read."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.adapter import Framework, whole
from rlmetrics._base.arrays import as_array, paste, sharding_of, snapshot
from rlmetrics._base.frameworks import framework_of, is_remote
from rlmetrics._base.shares import Share, any_away, share_of
from rlmetrics._ledger.batches import Weight, check_spread, check_weight
from rlmetrics._ledger.keys import NUMBER, Leaf
from rlmetrics.comm.protocol import Communicator
from rlmetrics.reducers.base import Form

_NO_ARRAYS = str, float, type(None)
_STACK = 64  # A longer stack would take JAX long to compile.


class Held(NamedTuple):
    """A copy on a device, or one item of it."""

    framework: Framework
    buffer: Any
    at: tuple[int, ...]


class Waiting(NamedTuple):
    """What a call's entry has in place of its parts."""

    rest: list[tuple[int, Leaf]]
    values: dict[int, Any]  # By place: an array, a `Share` of one, a string or None.
    weight: Share | float | None


def read_weight(weight: Any) -> Weight | Share:
    """A weight that is on a device, or sharded, is checked once it is read."""
    if any_away([weight]):
        share = share_of("weight", weight, None)
        if any(is_remote(piece) for _, piece in share.pieces) or not share.covers(
            whole(share.shape)
        ):
            return share
    return check_weight(weight)


def describe_call(
    rest: list[tuple[int, Leaf]], row: Sequence[Any], weight: Any, comm: Communicator
) -> Waiting:
    """Check all that can be checked without a value."""
    values = {}
    if isinstance(weight, np.ndarray):
        weight = share_of("weight", weight, None)
    one_weight = not getattr(weight, "shape", ())
    for at, leaf in rest:
        if leaf.address[1] != NUMBER:
            values[at] = snapshot(leaf.name, row[at])
            continue
        if (
            leaf.taped
            and one_weight
            and framework_of(type(row[at]))
            and not sharding_of(repr(leaf.name), row[at])
        ):
            values[at] = row[at]  # The commonest case has no shape to check, and needs no `Share`.
            continue
        share = values[at] = share_of(repr(leaf.name), row[at], comm)
        forms = [key.traits.form for key in leaf.keys.values()]
        by_row = any(
            k.traits.form is not Form.VALUES and k.traits.keeps > 1 for k in leaf.keys.values()
        )
        if by_row and share.pieces and not all(map(share.covers, share.rows())):
            raise ValueError(
                f"{leaf.name!r} is sharded along a later axis, so no rank has whole rows to "
                "keep. Shard it along its first axis only."
            )
        if isinstance(weight, Share) and weight.shape and forms.count(Form.RAW) < len(forms):
            check_spread(leaf.name, weight.shape, share.shape)
            if not all(weight.covers(weight.under(region)) for region, _ in share.pieces):
                raise ValueError(
                    f"Another process holds the weights for this one's part of {leaf.name!r}. "
                    "Shard weight as the values are sharded, or replicate it."
                )
    return Waiting(rest, values, weight)


def _pieces(call: Waiting) -> list[Any]:
    pieces = []
    for value in (*call.values.values(), call.weight):
        if type(value) is Share:
            pieces += [piece for _, piece in value.pieces]
        elif type(value) not in _NO_ARRAYS:
            pieces.append(value)
    return pieces


def _changed(call: Waiting, change: Callable[[Any], Any]) -> Waiting:
    def apply(value: Any) -> Any:
        if type(value) is not Share:
            return value if type(value) in _NO_ARRAYS else change(value)
        return Share(value.shape, [(region, change(piece)) for region, piece in value.pieces])

    return Waiting(call.rest, {at: apply(v) for at, v in call.values.items()}, apply(call.weight))


def must_wait(call: Waiting) -> bool:
    return any(map(is_remote, _pieces(call)))


def hold(call: Waiting) -> tuple[Waiting, int]:
    """Copy the call's arrays where they are, and say about how many bytes that takes."""
    copies: dict[int, Any] = {}
    scalars: dict[tuple[Framework, Hashable], list[Any]] = {}
    pieces = _pieces(call)
    for piece in pieces:
        framework = framework_of(type(piece))
        # A scalar that is ready goes with the others, or each call might stack another number.
        if framework is not None and not piece.shape:
            scalars.setdefault((framework, framework.place(piece)), []).append(piece)
        elif framework is not None and framework.is_remote(piece):
            copies[id(piece)] = Held(framework, framework.copy(piece), ())
        else:
            copies[id(piece)] = as_array("An array", piece).copy()
    for (framework, _), group in scalars.items():
        for few in (group[start : start + _STACK] for start in range(0, len(group), _STACK)):
            buffer = framework.stack(few)
            copies |= {id(piece): Held(framework, buffer, (at,)) for at, piece in enumerate(few)}
    size = sum(512 + math.prod(x.shape) * x.dtype.itemsize if x.shape else 512 for x in pieces)
    return _changed(call, lambda piece: copies[id(piece)]), size


def fetch(calls: Sequence[Waiting]) -> list[Waiting]:
    """The calls with their arrays on the host, after a few transfers for all of them."""
    buffers: dict[Framework, dict[int, Any]] = {}
    for piece in (piece for call in calls for piece in _pieces(call) if type(piece) is Held):
        buffers.setdefault(piece.framework, {})[id(piece.buffer)] = piece.buffer
    host: dict[int, Any] = {}
    for framework, found in buffers.items():
        arrays = framework.read([*found.values()])
        host |= dict(zip(found, map(functools.partial(as_array, "An array"), arrays)))

    def read(piece: Any) -> Any:
        if type(piece) is Held:
            return host[id(piece.buffer)][(*piece.at, ...)]
        return as_array("An array", piece)

    return [_changed(call, read) for call in calls]


def weight_of(call: Waiting) -> Share | float | None:
    """The checked weight of a call that is on the host."""
    if not isinstance(call.weight, Share):
        return call.weight
    pieces = [(region, check_weight(piece)) for region, piece in call.weight.pieces]
    if call.weight.shape:
        return Share(call.weight.shape, pieces)
    return float(pieces[0][1]) if pieces else 0.0


def unpack(share: Share, weight: Share | float | None, spread: bool) -> tuple[Any, Weight]:
    """A leaf's values on this rank, and a weight for those alone."""
    if not isinstance(weight, Share) and [at for at, _ in share.pieces] == [whole(share.shape)]:
        return share.pieces[0][1], weight
    values, own = share.gathered()
    if isinstance(weight, Share):
        if not (spread and share.pieces):
            return values, None
        blocks = []
        for region in share.rows():
            block = paste(weight.pieces, weight.under(region))[0]
            blocks.append(np.broadcast_to(block, [stop - start for start, stop in region]))
        return values, np.concatenate(blocks) * own
    size = math.prod(share.shape)
    if not own.all():
        return values, own * (1.0 if weight is None else weight / size)
    return values, weight * values.size / size if weight and values.size != size else weight
