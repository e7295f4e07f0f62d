"""A frozen table: what one worker sends to another.

Most keys are means, and most workers send the same keys. So the means travel as one block of
floats that is added up for all keys at once, and a repeated list of keys is unpickled only once.
"""

import functools
import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import floats_of
from rlmetrics._ledger.rules import Labels
from rlmetrics.reducers.base import THIS_WORKER, Form, Reducer
from rlmetrics.reducers.basic import Mean
from rlmetrics.trees import Path

Entry = tuple[Path, str, Reducer, Any]  # A key's path, kind, reducer and partial.


class Header(NamedTuple):
    paths: tuple[Path, ...]
    kinds: str  # A letter for each key.
    packed: bytes  # For each key, whether it is in the block of means.
    labels: Labels


class Partial:
    """What `Metrics.drain` returns and `Metrics.merge` takes. Its attributes are not public."""

    __slots__ = ("header", "means", "nans", "others", "seconds", "worker")

    def __init__(
        self,
        header: Header,
        means: bytes,
        others: tuple[Any, ...],
        nans: dict[str, int],
        worker: int,
        seconds: float,
    ) -> None:
        self.header, self.means, self.others, self.nans = header, means, others, nans
        self.worker, self.seconds = worker, seconds

    def __reduce__(self) -> tuple[Any, ...]:
        header = pickle.dumps(tuple(self.header), pickle.HIGHEST_PROTOCOL)
        return _unpickle, (header, self.means, self.others, self.nans, self.worker, self.seconds)

    def __repr__(self) -> str:
        return f"<partial of {len(self.header.paths)} keys, for Metrics.merge>"


@functools.lru_cache(maxsize=8)
def _read_header(header: bytes) -> Header:
    return Header(*pickle.loads(header))


def _unpickle(header: bytes, *rest: Any) -> Partial:
    return Partial(_read_header(header), *rest)


def freeze(
    entries: Sequence[Entry],
    labels: Labels,
    nans: dict[str, int],
    worker: int = THIS_WORKER,
    seconds: float = 0.0,
) -> Partial:
    paths, kinds, reducers, partials = zip(*entries) if entries else ((),) * 4
    packed = bytes([type(r) is Mean and r._form is Form.VALUES for r in reducers])
    means = floats_of([*itertools.chain(*itertools.compress(partials, packed))]).tobytes()
    others = tuple([partial for partial, is_packed in zip(partials, packed) if not is_packed])
    return Partial(
        Header(paths, "".join(kinds), packed, labels), means, others, nans, worker, seconds
    )


def columns(run: Sequence[Partial]) -> Iterator[tuple[Path, str, Sequence[Any]]]:
    """Each key's path, kind and partials, from tables with one header. Means come merged."""
    header = run[0].header
    block = np.frombuffer(b"".join([table.means for table in run])).reshape(len(run), -1)
    with np.errstate(all="ignore"):
        sums = np.add.reduce(block).tolist()
    means, others = zip(zip(sums[0::2], sums[1::2])), zip(*[table.others for table in run])
    found = [next(means if is_packed else others) for is_packed in header.packed]
    return zip(header.paths, header.kinds, found)
