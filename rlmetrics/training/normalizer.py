"""A running observation filter that ranks and actors can share."""

from __future__ import annotations

import math
import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, overload

import numpy as np

from rlmetrics._base.arrays import Array, Shape, Values, as_array
from rlmetrics._base.checks import describe, real_number, whole_number
from rlmetrics._base.shards import own_part
from rlmetrics._engine import states
from rlmetrics._engine.lock import Lock, watch_forks
from rlmetrics._engine.states import decode, encode
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, refuse_under_launcher, resolve
from rlmetrics.moments import Moments
from rlmetrics.training import _copies, _running
from rlmetrics.training._copies import marks_of, snapshots_of, with_marks
from rlmetrics.training._running import Operands
from rlmetrics.trees import Path, leaves, name_of, nest

Observation = Values | Mapping[Any, Any]
ObservationShape = SupportsIndex | Sequence[SupportsIndex] | Mapping[Any, Any]
# Inside a Normalizer, an observation is a flat dict by path. One array has the empty path.
MomentsByPath = dict[Path, Moments]

# `shape` decides which of the two these are. A typed caller would have to narrow a union each time.
MomentsOrDict: TypeAlias = Any
ScalingOrDict: TypeAlias = Any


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


class Normalizer:
    """Scales observations by the running mean and deviation of each feature.

    `update` takes observations in, and calling the normalizer scales them. Ranks share what they
    have seen by `sync`, and actors by `drain`, `merge` and `adopt`. Threads can share one. What a
    copy inherits, be it a pickle, a deep copy, a forked child or a loaded state, counts once.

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
        self._lacks_comm = comm is None
        self._center = bool(center)
        self._clip = math.inf if clip is None else real_number("clip", clip)
        self._eps = real_number("eps", eps)
        self._loaded = False  # Since the last `sync`, which checks that all ranks did, or none.
        self._blank = {
            path: Moments.of(np.empty((0, *sizes)), axis=0) for path, sizes in self._shapes.items()
        }
        self._start(self._blank, self._blank)
        self._lock = Lock("Normalizer")
        watch_forks(self)

    def _start(self, shared: MomentsByPath, new: MomentsByPath) -> None:
        """Scale by both, and hand on only `new`, which copies know by a new origin."""
        self._origin = os.urandom(8).hex()
        self._operands: dict[Path, Operands] = {}  # A cache.
        self._shared = shared
        self._new = new
        self._is_copied = False

    def _marked_new(self) -> MomentsByPath:
        """`_new` as others get it: with a mark, if a copy may have some of it."""
        return _copied(self._new, self._origin) if self._is_copied else self._new

    @property
    def moments(self) -> MomentsOrDict:
        """The `Moments` in use, for each feature. They are in a nested dict if `shape` is one.

        >>> normalizer = Normalizer({"arm": 2})
        >>> normalizer.update({"arm": [[1, 10], [3, 30]]})
        >>> normalizer.moments["arm"].mean.tolist()
        [2.0, 20.0]
        """
        with self._lock:
            return _like_observation(_together(self._shared, self._marked_new()))

    @property
    def scaling(self) -> ScalingOrDict:
        """A copy of the `Scaling` that a call applies now, in a nested dict if `shape` is one.

        >>> normalizer = Normalizer((2,), clip=5)
        >>> normalizer.update([[1, 10], [3, 30]])
        >>> normalizer.scaling
        Scaling(shift=array([ 2., 20.]), scale=array([ 1., 10.]), clip=array([5., 5.]))
        """
        scalings = {}
        with self._lock, np.errstate(all="ignore"):
            for path, shape in self._shapes.items():
                operands = self._operands_for(path)
                fields = operands.shift, operands.scale, operands.high
                scalings[path] = Scaling._make(np.full(shape, field) for field in fields)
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
        with self._lock.not_nested():
            for path, shape in self._shapes.items():
                what = _subscript("x", path)
                array = own_part(what, _look_up("x", x, path), self._comm, len(shape))
                _check_shape(what, array, shape)
                old = self._new[path]
                extended = _running.extended(old, array)
                new[path] = with_marks(extended, marks_of(old), snapshots_of(old))
            self._operands = {}
            self._new = new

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
            with self._lock:
                operands = _running.operands(
                    self._shared[path], self._new[path], self._eps, self._clip
                )
                if not self._center:
                    operands.shift = np.zeros(operands.shift.shape)
                self._operands[path] = operands
        return operands

    def sync(self) -> None:
        """Pool what the ranks have seen since the last `sync`. Collective: one allgather.

        After it, all ranks scale alike, and each observation has counted once.

        Raises:
            ValueError: On all ranks, if their shapes differ or only some have loaded a state, and
                under a launcher such as torchrun if there is no `comm`.

        >>> from rlmetrics.testing import run_ranks
        >>> def rank(comm):
        ...     normalizer = Normalizer((), comm=comm)
        ...     normalizer.update(10 * comm.rank)
        ...     normalizer.sync()
        ...     return normalizer.moments.mean
        >>> run_ranks(rank, 2)
        [5.0, 5.0]
        """
        if self._lacks_comm:
            refuse_under_launcher("Normalizer")
        with self._lock.not_nested():
            messages = exchange(self._comm, "Normalizer.sync", self._sync_message)
            shapes, histories, unshared = zip(*messages)
            for rank, other in enumerate(shapes):
                if other != shapes[0]:
                    raise ValueError(
                        f"The Normalizer has shape {_like_observation(shapes[0])} on rank 0 "
                        f"but {_like_observation(other)} on rank {rank}."
                    )
            states.check_same_history("Normalizer", histories)
            # The marks of what is shared may differ between ranks, so they have no say here.
            pooled = _merged(self._blank, unshared, known=self._blank)
            self._start(_together(self._shared, pooled), self._blank)
            self._loaded = False

    def _sync_message(self) -> tuple[dict[Path, Shape], object, MomentsByPath]:
        """The shapes, a history that must be the same on all ranks, and what is new."""
        fingerprints = {path: _fingerprint(moments) for path, moments in self._shared.items()}
        return self._shapes, (self._loaded, fingerprints), self._marked_new()

    def drain(self) -> MomentsOrDict:
        """Hand on what is new since the last `drain` or `sync`. It also stays in use here.

        Returns:
            `Moments` for a driver's `merge`. They are in a nested dict if `shape` is one.

        >>> worker = Normalizer(())
        >>> worker.update([1, 2, 6])
        >>> worker.drain().count, worker.drain().count, worker.moments.count
        (3, 0, 3)
        """
        with self._lock.not_nested():
            new = self._marked_new()
            self._start(_together(self._shared, new), self._blank)
        return _like_observation(new)

    def merge(self, *partials: Moments | Mapping[Any, Any]) -> None:
        """Take in what workers have seen, as if by `update`. What a copy inherited counts once.

        Args:
            *partials: What `drain` returned on normalizers of the same shape.

        Raises:
            ValueError: If copies would make some observations count twice. Nothing changes then.

        >>> driver = Normalizer(())
        >>> worker = Normalizer(())
        >>> driver.update(1)
        >>> worker.update([2, 6])
        >>> driver.merge(worker.drain())
        >>> driver.moments.mean
        3.0
        """
        drained = [self._read_moments("A partial", partial) for partial in partials]
        with self._lock.not_nested():
            new = _merged(self._new, drained, known=_together(self._shared, self._marked_new()))
            self._operands = {}
            self._new = new

    def adopt(self, moments: Moments | Mapping[Any, Any]) -> None:
        """Use a driver's moments, along with what was seen here since the last `drain`.

        Args:
            moments: The `moments` of a normalizer of the same shape. No `drain` hands them back.
                If this is a copy of that one, they must have been read since it was made.

        >>> driver = Normalizer(())
        >>> worker = Normalizer(())
        >>> driver.update([1, 2])
        >>> worker.update(6)
        >>> worker.adopt(driver.moments)
        >>> worker.moments.mean, worker.drain().mean
        (3.0, 6.0)
        """
        adopted = self._read_moments("moments", moments)
        shared = {}
        with self._lock.not_nested():
            for path, own in self._marked_new().items():
                marks = marks_of(adopted[path])
                rest = _copies.without(adopted[path], _copies.overlap(own, marks))
                shared[path] = with_marks(rest, marks, {})
            self._operands = {}
            self._shared = shared

    def _read_moments(self, argument: str, tree: object) -> MomentsByPath:
        by_path = {}
        for path, shape in self._shapes.items():
            what = _subscript(argument, path)
            moments = _look_up(argument, tree, path)
            if not isinstance(moments, Moments):
                raise TypeError(f"{what} must be Moments, got {describe(moments)}.")
            if not moments._seen and not moments._shape:  # `Moments()` fits any shape.
                moments = self._blank[path]
            if moments._shape != shape:
                raise ValueError(f"{what} must have shape {shape}, got {moments._shape}.")
            by_path[path] = moments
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
        with self._lock:
            has_new = any(new._seen for new in self._new.values())
            local = _encoded(self._new) if has_new else []
            shared = _encoded(self._shared)
            state = states.seal("Normalizer", self._comm, shared=shared, local=local, extra={})
            if has_new:  # Whoever loads it has a copy, so note that these values count here.
                checksum = state["checksum"]
                self._new = {path: _copies.saved(new, checksum) for path, new in self._new.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all moments with saved ones. Every rank must load a state from the same moment.

        What the saving rank had not yet shared is restored on the rank with its number alone. The
        state of a single process is whole, and so serves any number of ranks.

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
        shared = _decoded(state["shared"])
        shapes = {path: moments._shape for path, moments in shared.items()}
        if shapes != self._shapes:
            raise ValueError(
                f"This state is for shape {_like_observation(shapes)}, "
                f"not for {_like_observation(self._shapes)}."
            )
        new = _decoded(state["local"]) or self._blank
        checksum = state["checksum"]
        is_own = states.owns(state, self._comm)
        with self._lock.not_nested():
            for path, before in self._new.items():
                if checksum in marks_of(before):  # Its own state, so it still knows its copies.
                    marks = marks_of(self._shared[path]) | {self._origin: new[path]._seen}
                    shared[path] = with_marks(shared[path], marks, {})
                    new[path] = _copies.rolled_back(before, checksum, new[path])
            new = _copied(new, checksum)
            if state["size"] == 1 < self._comm.size:  # All that one process saw is shared.
                shared = _together(shared, new)
                new = self._blank
            elif state["local"] and (self._comm.size < state["size"] or not is_own):
                warnings.warn(
                    f"Rank {state['rank']} of {state['size']} saved this Normalizer with unshared "
                    "observations, so those of the other ranks since the last sync are lost. Call "
                    "Normalizer.sync() on every rank before saving, or load each rank's own state.",
                    stacklevel=2,
                )
            self._start(shared, new if is_own else self._blank)
            self._loaded = True

    def _before_fork(self) -> None:
        self._is_copied = True

    def _after_fork(self) -> None:
        self._start(self._shared, self._marked_new())

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._is_copied = True
            # The copy keeps `_origin` only until `__setstate__` has marked what it inherits.
            return vars(self) | {"_lock": None, "_operands": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_origin" not in state:  # A pickle of rlmetrics 0.3 or earlier. Its contents name it.
            self._origin = states.digest([_encoded(self._shared), _encoded(self._new)])
            self._lacks_comm = False
        self._start(self._shared, _copied(self._new, self._origin))
        self._lock = Lock("Normalizer")
        watch_forks(self)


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


def _copied(new: MomentsByPath, origin: str) -> MomentsByPath:
    return {path: _copies.copied(moments, origin) for path, moments in new.items()}


def _together(shared: MomentsByPath, new: MomentsByPath) -> MomentsByPath:
    return {path: _copies.together(shared[path], new[path]) for path in shared}


def _merged(
    first: MomentsByPath, others: Sequence[MomentsByPath], known: MomentsByPath
) -> MomentsByPath:
    return {
        path: _copies.merged(moments, [other[path] for other in others], marks_of(known[path]))
        for path, moments in first.items()
    }


def _fingerprint(moments: Moments) -> tuple[int, int]:
    """It is equal on ranks that have shared the same."""
    # NaN has many bit patterns, and a saved state does not keep them apart.
    return moments._seen, zlib.crc32(np.nan_to_num(moments.mean).tobytes())


def _encoded(by_path: MomentsByPath) -> list[dict[str, Any]]:
    return [
        {"path": list(path), "moments": encode(_copies.plain(moments))}
        for path, moments in by_path.items()
    ]


def _decoded(entries: list[dict[str, Any]]) -> MomentsByPath:
    return {tuple(entry["path"]): decode(entry["moments"]) for entry in entries}
