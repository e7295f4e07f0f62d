"""A running observation filter that ranks and actors can share."""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, overload

import numpy as np

from rlmetrics._base.arrays import Array, Values, as_array, as_floats
from rlmetrics._base.assembly import own_part
from rlmetrics._base.checks import describe, real_number, whole_number
from rlmetrics._stateful import envelope
from rlmetrics._stateful.codec import decode, encode
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.moments import Moments
from rlmetrics.training import _running
from rlmetrics.trees import Path, leaves, name_of, nest

Shape = tuple[int, ...]
ByPath = dict[Path, Moments]  # A plain observation has the one path ().
Observation = Values | Mapping[Any, Any]


class Scaling(NamedTuple):
    shift: Array
    scale: Array
    clip: Array


class Normalizer:
    """Scales observations by the running mean and deviation of each feature.

    `shape` is that of one observation, or a dict of shapes; other keys then pass through.
    `clip=None` does not clip.

    >>> normalizer = Normalizer((2,))
    >>> normalizer.update([[1, 10], [3, 30]])
    >>> normalizer([3.0, 10.0]).tolist()
    [1.0, -1.0]
    """

    def __init__(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex] | Mapping[Any, Any],
        *,
        comm: Communicator | None = None,
        center: bool = True,
        clip: float | None = 10.0,
        eps: float = 1e-8,
    ) -> None:
        found = leaves(shape) if isinstance(shape, Mapping) else [((), shape)]
        self._shapes = {path: _read_shape(path, sizes) for path, sizes in found}
        if not self._shapes:
            raise ValueError("shape must have at least one key, got an empty dict.")
        self._comm = resolve(comm)
        self._center = bool(center)
        self._clip = math.inf if clip is None else real_number("clip", clip)
        self._eps = real_number("eps", eps)
        self._loaded = False  # Since the last sync.
        self._blank = {
            path: Moments.of(np.empty((0, *shape)), axis=0) for path, shape in self._shapes.items()
        }
        self._set(shared=self._blank, new=self._blank)

    def _set(self, *, shared: ByPath, new: ByPath) -> None:
        self._scalings: dict[Path, tuple[Array, Array, Array, Array]] = {}
        self._shared, self._new = shared, new

    @property
    def moments(self) -> Any:
        """The `Moments` in use for each feature, in a dict if `shape` is one."""
        return _nested(_merge(self._shared, self._new))

    @property
    def scaling(self) -> Any:
        """The arrays `(shift, scale, clip)` of a call, in a dict if `shape` is one.

        `normalizer(x)` is `np.clip((x - shift) / scale, -clip, clip)`.

        >>> normalizer = Normalizer((2,), clip=5)
        >>> normalizer.update([[1, 10], [3, 30]])
        >>> [array.tolist() for array in normalizer.scaling]
        [[2.0, 20.0], [1.0, 10.0], [5.0, 5.0]]
        """
        scalings = {}
        for path, shape in self._shapes.items():
            with np.errstate(all="ignore"):
                shift, scale, _, clip = self._scaling(path)
            scalings[path] = Scaling(*(np.full(shape, part) for part in (shift, scale, clip)))
        return _nested(scalings)

    def update(self, x: Observation) -> None:
        """Take in one observation or a batch, skipping NaN and infinity. It counts at once."""
        new = {}
        for path, shape in self._shapes.items():
            rows, old = self._read(x, path, own=True), self._new[path]
            if rows.ndim != len(shape) + 1:
                rows = rows.reshape(math.prod(rows.shape[: rows.ndim - len(shape)]), *shape)
            with np.errstate(all="ignore"):
                new[path] = _running.extended(old, rows) or old.merge(_finite_moments(rows))
        self._set(shared=self._shared, new=new)

    @overload
    def __call__(self, x: Mapping[Any, Any]) -> dict[Any, Any]: ...
    @overload
    def __call__(self, x: Values) -> Array: ...

    def __call__(self, x: Observation) -> Any:
        """Return `(x - mean) / max(std, eps)`, clipped. It never updates."""
        results = {}
        for path in self._shapes:
            array = self._read(x, path)
            dtype = array.dtype if array.dtype.kind == "f" else np.float32
            with np.errstate(all="ignore"):
                array = as_floats(array) if array.dtype.hasobject else array
                scaled = _running.scaled(array, *self._scaling(path))
                results[path] = scaled.astype(dtype, copy=False)
        return _replace(x, (), results)

    def _scaling(self, path: Path) -> tuple[Array, Array, Array, Array]:
        """The shift, the scale, and the bounds to clip to."""
        if path not in self._scalings:
            shared, new = self._shared[path], self._new[path]
            eps, low, high = _as_arrays(self._eps, -self._clip, self._clip)
            if found := _running.mean_and_std(shared, new):
                mean, scale = found[0], np.maximum(found[1], eps)
            else:
                moments = shared.merge(new)
                ready = moments.count >= 2  # Any other feature is left as it is.
                mean, high = np.where(ready, moments.mean, 0.0), np.where(ready, high, np.inf)
                scale, low = np.where(ready, np.maximum(moments.std(), eps), 1.0), -high
            self._scalings[path] = mean if self._center else np.zeros(mean.shape), scale, low, high
        return self._scalings[path]

    def _read(self, x: Any, path: Path, own: bool = False) -> Array:
        """With `own`, a global array gives only the observations that this rank counts."""
        what, shape = _called("x", path), self._shapes[path]
        value = _find("x", x, path) if path else x
        array = own_part(what, value, self._comm, len(shape)) if own else as_array(what, value)
        if shape and array.shape[-len(shape) :] != shape:
            raise ValueError(
                f"{what} must have shape {shape} or be a batch of that, got {array.shape}."
            )
        return array

    def sync(self) -> None:
        """Share what is new, after which all ranks are identical. Collective: one allgather."""

        def prepare() -> tuple[Any, ...]:
            shared = {p: (m._seen, _fingerprint(m.mean)) for p, m in self._shared.items()}
            return self._shapes, (self._loaded, shared), self._new

        shapes, histories, news = zip(*exchange(self._comm, "Normalizer.sync", prepare))
        for rank, other in enumerate(shapes):
            if other != shapes[0]:
                raise ValueError(
                    f"The Normalizer has shape {_nested(shapes[0])} on rank 0 "
                    f"but {_nested(other)} on rank {rank}."
                )
        envelope.check_same_history("Normalizer", histories)
        self._set(shared=_merge(self._shared, *news), new=self._blank)
        self._loaded = False

    def drain(self) -> Any:
        """Return what is new since the last `drain`, for a driver's `merge`. It stays in use."""
        new = self._new
        self._set(shared=_merge(self._shared, new), new=self._blank)
        return _nested(new)

    def merge(self, *partials: Moments | Mapping[Any, Any]) -> None:
        """Put in what workers' `drain` gave."""
        news = [self._read_moments("A partial", partial) for partial in partials]
        self._set(shared=self._shared, new=_merge(self._new, *news))

    def adopt(self, moments: Moments | Mapping[Any, Any]) -> None:
        """Use a driver's `moments`, along with what was seen here since the last `drain`."""
        self._set(shared=self._read_moments("moments", moments), new=self._new)

    def _read_moments(self, name: str, given: Any) -> ByPath:
        found = {path: _find(name, given, path) for path in self._shapes}
        for path, moments in found.items():
            what, shape = _called(name, path), self._shapes[path]
            if not isinstance(moments, Moments):
                raise TypeError(f"{what} must be Moments, got {describe(moments)}.")
            if moments._shape != shape and moments != Moments():
                raise ValueError(f"{what} must have shape {shape}, got {moments._shape}.")
        return _merge(self._blank, found)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in JSON types only. Right after `sync`, any rank's serves all."""
        local = self._new if any(moments._seen for moments in self._new.values()) else {}
        return envelope.seal(
            "Normalizer", self._comm, shared=_save(self._shared), local=_save(local), extra={}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        What the saving rank had not yet shared is restored on that rank number alone.
        """
        envelope.check("Normalizer", state)
        shared, local = _load(state["shared"]), _load(state["local"])
        shapes = {path: moments._shape for path, moments in shared.items()}
        if shapes != self._shapes:
            raise ValueError(
                f"This state is for shape {_nested(shapes)}, not for {_nested(self._shapes)}."
            )
        envelope.warn_if_inexact(state, self._comm, "sync")
        self._set(
            shared=shared, new=local if local and envelope.owns(state, self._comm) else self._blank
        )
        self._loaded = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _scalings={})  # Another release may have cached another form.


@functools.lru_cache(maxsize=64)
def _as_arrays(*numbers: float) -> list[Array]:
    """numpy takes a 0-d array twice as fast as a Python number."""
    return [np.array(number) for number in numbers]


def _read_shape(path: Path, sizes: Any) -> Shape:
    sizes = sizes if isinstance(sizes, tuple | list) else (sizes,)
    return tuple(whole_number(_called("shape", path), size, minimum=0) for size in sizes)


def _finite_moments(rows: Array) -> Moments:
    """The plain path of `update`."""
    infinite = np.isinf(as_floats(rows) if rows.dtype.kind == "O" else rows)
    return Moments.of(np.where(infinite, np.nan, rows) if infinite.any() else rows, axis=0)


def _called(name: str, path: Path) -> str:
    return f"{name}[{name_of(path)!r}]" if path else name


def _find(name: str, tree: Any, path: Path) -> Any:
    for depth, key in enumerate(path):
        if not isinstance(tree, Mapping):
            raise TypeError(f"{_called(name, path[:depth])} must be a dict, got {describe(tree)}.")
        if key not in tree:
            raise ValueError(f"{name} lacks {name_of(path)!r}, which is in the Normalizer's shape.")
        tree = tree[key]
    return tree


def _replace(node: Any, path: Path, values: dict[Path, Any]) -> Any:
    """Copy `node` as far down as `values` reach, with them in place."""
    if path in values:
        return values[path]
    if not any(target[: len(path)] == path for target in values):
        return node
    return {key: _replace(child, (*path, key), values) for key, child in node.items()}


def _nested(by_path: dict[Path, Any]) -> Any:
    return by_path[()] if () in by_path else nest(by_path.items())


def _merge(first: ByPath, *others: ByPath) -> ByPath:
    for other in others:
        first = {path: moments.merge(other[path]) for path, moments in first.items()}
    return first


def _fingerprint(values: Any) -> int:
    # NaN has many bit patterns, and a saved state does not keep them apart.
    return zlib.crc32(np.nan_to_num(values).tobytes())


def _save(by_path: ByPath) -> list[dict[str, Any]]:
    return [{"path": list(path), "moments": encode(moments)} for path, moments in by_path.items()]


def _load(entries: list[dict[str, Any]]) -> ByPath:
    return {tuple(entry["path"]): decode(entry["moments"]) for entry in entries}
