"""A running observation filter that ranks and actors can share."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlmetrics._base import states
from rlmetrics._base.arrays import Array, as_array, as_floats
from rlmetrics._base.checks import describe, real_number, whole_number
from rlmetrics._base.codec import decode, encode
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.moments import Moments
from rlmetrics.trees import Path, leaves, name_of, nest

Shape = tuple[int, ...]
ByPath = dict[Path, Moments]  # A plain observation has the one path ().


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
        shape: Any,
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
        self._shared, self._new = shared, new
        self._in_use: ByPath | None = None
        self._scalings: dict[Path, tuple[Any, ...]] = {}

    def _current(self) -> ByPath:
        if self._in_use is None:
            self._in_use = _merge(self._shared, self._new)
        return self._in_use

    @property
    def moments(self) -> Any:
        """The `Moments` in use for each feature, in a dict if `shape` is one."""
        return _nested(self._current())

    def update(self, x: Any) -> None:
        """Take in one observation or a batch, skipping NaN and infinity. It counts at once."""
        batch = {}
        for path, shape in self._shapes.items():
            array = self._read(x, path)
            rows = array.reshape(math.prod(array.shape[: array.ndim - len(shape)]), *shape)
            infinite = np.isinf(as_floats(rows) if rows.dtype.kind == "O" else rows)
            batch[path] = Moments.of(
                np.where(infinite, np.nan, rows) if infinite.any() else rows, axis=0
            )
        self._set(shared=self._shared, new=_merge(self._new, batch))

    def __call__(self, x: Any) -> Any:
        """Return `(x - mean) / max(std, eps)`, clipped. It never updates."""
        scaled = {path: self._scale(path, self._read(x, path)) for path in self._shapes}
        return _replace(x, (), scaled)

    def _scale(self, path: Path, array: Array) -> Array:
        if path not in self._scalings:
            moments = self._current()[path]
            mean = moments.mean if self._center else 0.0
            scaling: tuple[Any, ...] = mean, np.maximum(moments.std(), self._eps), self._clip
            ready = np.asarray(moments.count >= 2)
            if not ready.all():
                scaling = tuple(np.where(ready, *pair) for pair in zip(scaling, (0.0, 1.0, np.inf)))
            self._scalings[path] = scaling
        mean, std, clip = self._scalings[path]
        with np.errstate(all="ignore"):
            scaled = np.asarray(as_floats(array) - mean)
            np.divide(scaled, std, out=scaled).clip(-clip, clip, out=scaled)
            return np.asarray(scaled, array.dtype if array.dtype.kind == "f" else np.float32)

    def _read(self, x: Any, path: Path) -> Array:
        what, shape = _called("x", path), self._shapes[path]
        array = as_array(what, _find("x", x, path))
        if array.shape[max(array.ndim - len(shape), 0) :] != shape:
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
        states.check_same_history("Normalizer", histories)
        self._set(shared=_merge(self._shared, *news), new=self._blank)
        self._loaded = False

    def drain(self) -> Any:
        """Return what is new since the last `drain`, for a driver's `merge`. It stays in use."""
        new = self._new
        self._set(shared=self._current(), new=self._blank)
        return _nested(new)

    def merge(self, *partials: Any) -> None:
        """Put in what workers' `drain` gave."""
        news = [self._read_moments("A partial", partial) for partial in partials]
        self._set(shared=self._shared, new=_merge(self._new, *news))

    def adopt(self, moments: Any) -> None:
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
        return states.seal(
            "Normalizer", self._comm, shared=_save(self._shared), local=_save(local), extra={}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a saved state. Every rank must load one from the same moment.

        What the saving rank had not yet shared is restored on that rank number alone.
        """
        states.check("Normalizer", state)
        shared, local = _load(state["shared"]), _load(state["local"])
        shapes = {path: moments._shape for path, moments in shared.items()}
        if shapes != self._shapes:
            raise ValueError(
                f"This state is for shape {_nested(shapes)}, not for {_nested(self._shapes)}."
            )
        states.warn_if_inexact(state, self._comm, "sync")
        self._set(
            shared=shared, new=local if local and states.owns(state, self._comm) else self._blank
        )
        self._loaded = True


def _read_shape(path: Path, sizes: Any) -> Shape:
    sizes = sizes if isinstance(sizes, tuple | list) else (sizes,)
    return tuple(whole_number(_called("shape", path), size, minimum=0) for size in sizes)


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
