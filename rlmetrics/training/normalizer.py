"""A running observation filter that ranks and actors can share."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, overload

import numpy as np

from rlmetrics._base.arrays import Array, Shape, Values, as_array
from rlmetrics._base.checks import describe, real_number, whole_number
from rlmetrics._base.shards import own_part
from rlmetrics._engine import states
from rlmetrics._engine.lock import watch_forks
from rlmetrics._engine.states import decode, encode
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.moments import Moments
from rlmetrics.training import _running
from rlmetrics.training._running import Operands
from rlmetrics.trees import Path, leaves, name_of, nest

Observation = Values | Mapping[Any, Any]
ObservationShape = SupportsIndex | Sequence[SupportsIndex] | Mapping[Any, Any]
MomentsByPath = dict[Path, Moments]

# `shape` decides which of the two these are. A typed caller would have to narrow a union each time.
MomentsOrDict: TypeAlias = Any
ScalingOrDict: TypeAlias = Any

_COPY_WARNING = (
    "This Normalizer is a copy (a pickle, a deep copy or a forked child's), and drain() returns "
    "observations that it inherited along with its own. A driver that has the inherited ones will "
    "count them again. Call drain() or sync() on the original before you copy it, or call drain() "
    "on the copy before you use it and discard the result."
)


class Scaling(NamedTuple):
    """What a `Normalizer` does to an observation `x`: `np.clip((x - shift) / scale, -clip, clip)`.

    Use it to export a policy with its filter. `y * scale + shift` undoes it for a value `y` that
    was not clipped. Each field is a float64 array with the shape of one observation.

    Attributes:
        shift: The mean of each feature, or 0 with `center=False`.
        scale: The deviation of each feature, and at least `eps`.
        clip: The bound on the result, which is infinite with `clip=None`.

    A feature with fewer than two values has a shift of 0, a scale of 1 and no bound.

    >>> normalizer = Normalizer(2)
    >>> normalizer.update([[1, 10], [3, 30]])
    >>> shift, scale, clip = normalizer.scaling
    >>> (normalizer([4.0, 5.0]) * scale + shift).tolist()
    [4.0, 5.0]
    """

    shift: Array
    scale: Array
    clip: Array


class _SyncMessage(NamedTuple):
    """What a rank sends in `sync`."""

    shapes: dict[Path, Shape]
    history: object  # Equal on ranks whose shared moments are equal.
    new: MomentsByPath


class Normalizer:
    """Scales observations by the running mean and deviation of each feature.

    `update` takes observations in, and calling the normalizer scales them. Ranks share what they
    have seen by `sync`, and actors by `drain`, `merge` and `adopt`. It is not thread-safe: give
    each thread its own.

    Args:
        shape: The shape of one observation, or its length. For observations that are dicts, a
            nested dict of shapes; any other keys of an observation then pass through.
        comm: The ranks that `sync` pools over. None means this process alone.
        center: Whether to subtract the mean. If not, it only divides by the deviation.
        clip: Results are clipped to lie from `-clip` to `clip`. None does not clip.
        eps: The least deviation to divide by.

    >>> normalizer = Normalizer((2,))
    >>> normalizer.update([[1, 10], [3, 30]])
    >>> normalizer([3.0, 10.0]).tolist()
    [1.0, -1.0]
    """

    def __init__(
        self,
        shape: ObservationShape,
        *,
        comm: Communicator | None = None,
        center: bool = True,
        clip: float | None = 10.0,
        eps: float = 1e-8,
    ) -> None:
        self._shapes = _read_shapes(shape)
        self._comm = resolve(comm)
        self._center = bool(center)
        self._clip = math.inf if clip is None else real_number("clip", clip)
        self._eps = real_number("eps", eps)
        self._loaded = False  # Whether a state was loaded since the last `sync`.
        self._inherited = 0  # How much of `_new` came with a copy, as `_count` measures it.
        self._blank = {
            path: Moments.of(np.empty((0, *sizes)), axis=0) for path, sizes in self._shapes.items()
        }
        self._set_moments(shared=self._blank, new=self._blank)
        watch_forks(self)

    def _set_moments(self, *, shared: MomentsByPath, new: MomentsByPath) -> None:
        """Both are in use. Only `new` is handed on, by the next `sync` or `drain`."""
        self._operands: dict[Path, Operands] = {}  # A cache.
        self._shared = shared
        self._new = new

    @property
    def moments(self) -> MomentsOrDict:
        """The `Moments` in use, for each feature. They are in a nested dict if `shape` is one.

        >>> normalizer = Normalizer({"arm": 2})
        >>> normalizer.update({"arm": [[1, 10], [3, 30]]})
        >>> normalizer.moments["arm"].mean.tolist()
        [2.0, 20.0]
        """
        return _like_observation(_merge(self._shared, self._new))

    @property
    def scaling(self) -> ScalingOrDict:
        """A copy of the `Scaling` that a call applies now, in a nested dict if `shape` is one.

        >>> normalizer = Normalizer((2,), clip=5)
        >>> normalizer.update([[1, 10], [3, 30]])
        >>> normalizer.scaling
        Scaling(shift=array([ 2., 20.]), scale=array([ 1., 10.]), clip=array([5., 5.]))
        """
        scalings = {}
        for path, shape in self._shapes.items():
            with np.errstate(all="ignore"):
                operands = self._operands_for(path)
            scalings[path] = Scaling(
                shift=np.full(shape, operands.shift),
                scale=np.full(shape, operands.scale),
                clip=np.full(shape, operands.high),
            )
        return _like_observation(scalings)

    def update(self, x: Observation) -> None:
        """Take in observations, skipping NaN and infinity. They count at once on this rank.

        Args:
            x: One observation, or a batch of shape (..., *shape). It is a dict of those if `shape`
                is a dict. Of a global array, each rank takes the observations that it holds.

        >>> normalizer = Normalizer(2)
        >>> normalizer.update([1, 10])
        >>> normalizer.update([[3, 30], [5, float("nan")]])
        >>> normalizer.moments.mean.tolist()
        [3.0, 20.0]
        """
        new = {}
        for path, shape in self._shapes.items():
            what = _subscript("x", path)
            array = own_part(what, _look_up("x", x, path), self._comm, len(shape))
            _check_shape(what, array, shape)
            new[path] = _running.extended(self._new[path], array)
        self._set_moments(shared=self._shared, new=new)

    @overload
    def __call__(self, x: Mapping[Any, Any]) -> dict[Any, Any]: ...
    @overload
    def __call__(self, x: Values) -> Array: ...

    def __call__(self, x: Observation) -> Array | dict[Any, Any]:
        """Return `(x - mean) / max(std, eps)`, clipped. It never updates, so evaluation may use it.

        A feature is left as it is until it has two values.

        Args:
            x: One observation, or a batch of shape (..., *shape). It is a dict of those if `shape`
                is a dict.

        Returns:
            A new numpy array with the shape and float type of `x`, or float32 for integers. For a
            dict, a new dict with such arrays, and with its other keys as they are.

        >>> normalizer = Normalizer({"speed": ()}, clip=3)
        >>> normalizer.update({"speed": [0, 4]})
        >>> normalizer({"speed": [4.0, 100.0], "level": "ice"})
        {'speed': array([1., 3.]), 'level': 'ice'}
        """
        results = {}
        for path, shape in self._shapes.items():
            what = _subscript("x", path)
            array = as_array(what, _look_up("x", x, path))
            _check_shape(what, array, shape)
            with np.errstate(all="ignore"):
                results[path] = _running.scaled(array, self._operands_for(path))
        observation: Array | dict[Any, Any] = _with_arrays(x, results)
        return observation

    def _operands_for(self, path: Path) -> Operands:
        operands = self._operands.get(path)
        if operands is None:
            operands = _running.operands(self._shared[path], self._new[path], self._eps, self._clip)
            if not self._center:
                operands.shift = np.zeros(operands.shift.shape)
            self._operands[path] = operands
        return operands

    def sync(self) -> None:
        """Pool what the ranks have seen since the last `sync`. Collective: one allgather.

        After it, all ranks scale alike, and each observation has counted once.

        Raises:
            ValueError: On all ranks, if their shapes differ or only some have loaded a state.

        >>> from rlmetrics.testing import run_ranks
        >>> def rank(comm):
        ...     normalizer = Normalizer((), comm=comm)
        ...     normalizer.update(10 * comm.rank)
        ...     normalizer.sync()
        ...     return normalizer.moments.mean
        >>> run_ranks(rank, 2)
        [5.0, 5.0]
        """
        messages = exchange(self._comm, "Normalizer.sync", self._sync_message)
        _check_same_shapes([message.shapes for message in messages])
        states.check_same_history("Normalizer", [message.history for message in messages])
        shared = _merge(self._shared, *[message.new for message in messages])
        self._set_moments(shared=shared, new=self._blank)
        self._loaded = False
        self._inherited = 0

    def _sync_message(self) -> _SyncMessage:
        fingerprints = {path: _fingerprint(moments) for path, moments in self._shared.items()}
        return _SyncMessage(self._shapes, (self._loaded, fingerprints), self._new)

    def drain(self) -> MomentsOrDict:
        """Hand on what is new since the last `drain` or `sync`. It also stays in use here.

        A pickle, a deep copy or a forked child inherits what the original had not yet drained. If
        such a copy takes in more and then drains both together, it warns, since a driver would
        count the inherited part twice. So drain or sync the original before you copy it, or drain
        the copy before you use it and discard the result.

        Returns:
            `Moments` for a driver's `merge`. They are in a nested dict if `shape` is one.

        >>> worker = Normalizer(())
        >>> worker.update([1, 2, 6])
        >>> worker.drain().count, worker.drain().count, worker.moments.count
        (3, 0, 3)
        """
        new = self._new
        if self._inherited > 0 and _count(new) > self._inherited:  # Both inherited and its own.
            warnings.warn(_COPY_WARNING, stacklevel=2)
        self._set_moments(shared=_merge(self._shared, new), new=self._blank)
        self._inherited = 0
        return _like_observation(new)

    def merge(self, *partials: Moments | Mapping[Any, Any]) -> None:
        """Take in what workers have seen, as if by `update`.

        Args:
            *partials: What `drain` returned on normalizers of the same shape.

        >>> driver = Normalizer(())
        >>> worker = Normalizer(())
        >>> driver.update(1)
        >>> worker.update([2, 6])
        >>> driver.merge(worker.drain())
        >>> driver.moments.mean
        3.0
        """
        drained = [self._read_moments("A partial", partial) for partial in partials]
        self._set_moments(shared=self._shared, new=_merge(self._new, *drained))

    def adopt(self, moments: Moments | Mapping[Any, Any]) -> None:
        """Use a driver's moments, along with what was seen here since the last `drain`.

        Args:
            moments: The `moments` of a normalizer of the same shape. No `drain` hands them back.

        >>> driver = Normalizer(())
        >>> worker = Normalizer(())
        >>> driver.update([1, 2])
        >>> worker.update(6)
        >>> worker.adopt(driver.moments)
        >>> worker.moments.mean, worker.drain().mean
        (3.0, 6.0)
        """
        self._set_moments(shared=self._read_moments("moments", moments), new=self._new)

    def _read_moments(self, argument: str, tree: object) -> MomentsByPath:
        by_path = {}
        for path, shape in self._shapes.items():
            what = _subscript(argument, path)
            moments = _look_up(argument, tree, path)
            if not isinstance(moments, Moments):
                raise TypeError(f"{what} must be Moments, got {describe(moments)}.")
            if moments._shape != shape and moments != Moments():
                raise ValueError(f"{what} must have shape {shape}, got {moments._shape}.")
            by_path[path] = self._blank[path].merge(moments)  # This gives `Moments()` a shape.
        return by_path

    def state_dict(self) -> dict[str, Any]:
        """Return the state, for `load_state_dict`. Right after `sync`, any rank's serves all.

        Returns:
            A dict of strict JSON types. It has the moments, but not `center`, `clip` or `eps`.

        >>> import json
        >>> normalizer = Normalizer(())
        >>> normalizer.update([1, 3])
        >>> state = normalizer.state_dict()
        >>> state["kind"], json.loads(json.dumps(state)) == state
        ('Normalizer', True)
        """
        local = []
        if _count(self._new):
            local = _encode_moments(self._new)
        shared = _encode_moments(self._shared)
        return states.seal("Normalizer", self._comm, shared=shared, local=local, extra={})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all moments with saved ones. Every rank must load a state from the same moment.

        What the saving rank had not yet shared is restored on the rank with its number alone.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            ValueError: If the state is damaged, or of another shape. Nothing changes then.

        >>> saved = Normalizer(())
        >>> saved.update([1, 3])
        >>> resumed = Normalizer(())
        >>> resumed.load_state_dict(saved.state_dict())
        >>> resumed([3.0]).tolist()
        [1.0]
        """
        states.check("Normalizer", state)
        shared = _decode_moments(state["shared"])
        local = _decode_moments(state["local"])
        shapes = {path: moments._shape for path, moments in shared.items()}
        if shapes != self._shapes:
            raise ValueError(
                f"This state is for shape {_like_observation(shapes)}, "
                f"not for {_like_observation(self._shapes)}."
            )
        states.warn_if_inexact(state, self._comm, "sync")
        if not local or not states.owns(state, self._comm):
            local = self._blank
        self._set_moments(shared=shared, new=local)
        self._loaded = True
        self._inherited = 0

    def _become_copy(self) -> None:
        # A worker's copy may be copied again on its way back, and must still warn at the driver.
        if not self._inherited:
            self._inherited = _count(self._new)

    def _after_fork(self) -> None:
        self._become_copy()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_operands": {}}  # A pickle names no private class.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("_scalings", None)  # The cache in older pickles.
        self._operands = {}
        self._inherited = state.get("_inherited", 0)  # Older pickles lack it.
        self._become_copy()
        watch_forks(self)


# Inside a Normalizer, an observation is a flat dict by path. One array has the empty path.


def _read_shapes(shape: object) -> dict[Path, Shape]:
    shapes = {}
    for path, sizes in leaves(shape) if isinstance(shape, Mapping) else [((), shape)]:
        what = _subscript("shape", path)
        if not isinstance(sizes, tuple | list):
            sizes = [sizes]
        shapes[path] = tuple(whole_number(what, size, minimum=0) for size in sizes)
    if not shapes:
        raise ValueError("shape must have at least one key, got an empty dict.")
    return shapes


def _subscript(argument: str, path: Path) -> str:
    """What an error calls the part of `argument` at `path`, such as `x['arm/angle']`."""
    return f"{argument}[{name_of(path)!r}]" if path else argument


def _look_up(argument: str, tree: object, path: Path) -> object:
    """Return the part of `tree` at `path`. Errors call the tree `argument`."""
    for key in path:
        if not isinstance(tree, Mapping):
            raise TypeError(
                f"{argument} must be a dict down to {name_of(path)!r}, got {describe(tree)}."
            )
        if key not in tree:
            raise ValueError(
                f"{argument} lacks {name_of(path)!r}, which is in the Normalizer's shape."
            )
        tree = tree[key]
    return tree


def _with_arrays(node: Any, arrays: dict[Path, Array], path: Path = ()) -> Any:
    """Copy the observation `node` as far down as `arrays` reach, with them in place."""
    if path in arrays:
        return arrays[path]
    if not any(target[: len(path)] == path for target in arrays):
        return node
    return {key: _with_arrays(child, arrays, (*path, key)) for key, child in node.items()}


def _like_observation(by_path: dict[Path, Any]) -> Any:
    """Return the one value, or the values in nested dicts."""
    return by_path[()] if () in by_path else nest(by_path.items())


def _check_shape(what: str, array: Array, shape: Shape) -> None:
    if shape and array.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{what} must have shape {shape} or be a batch of that, got {array.shape}."
        )


def _check_same_shapes(shapes_by_rank: list[dict[Path, Shape]]) -> None:
    first = shapes_by_rank[0]
    for rank, shapes in enumerate(shapes_by_rank):
        if shapes != first:
            raise ValueError(
                f"The Normalizer has shape {_like_observation(first)} on rank 0 "
                f"but {_like_observation(shapes)} on rank {rank}."
            )


def _merge(first: MomentsByPath, *others: MomentsByPath) -> MomentsByPath:
    merged = first
    for other in others:
        merged = {path: moments.merge(other[path]) for path, moments in merged.items()}
    return merged


def _count(by_path: MomentsByPath) -> int:
    """How many observations were taken in, added up over the paths."""
    return sum(moments._seen for moments in by_path.values())


def _fingerprint(moments: Moments) -> tuple[int, int]:
    # NaN has many bit patterns, and a saved state does not keep them apart.
    return moments._seen, zlib.crc32(np.nan_to_num(moments.mean).tobytes())


def _encode_moments(by_path: MomentsByPath) -> list[dict[str, Any]]:
    return [{"path": list(path), "moments": encode(moments)} for path, moments in by_path.items()]


def _decode_moments(entries: list[dict[str, Any]]) -> MomentsByPath:
    return {tuple(entry["path"]): decode(entry["moments"]) for entry in entries}
