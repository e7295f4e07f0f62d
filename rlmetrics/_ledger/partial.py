"""A frozen ledger, which one worker sends to another, and how many of them become one again.

Most keys are means, and most workers send the same keys. So the means travel as one block of
floats that is added up for all keys at once, and a repeated list of keys is unpickled only once.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import floats_of
from rlmetrics._ledger.keys import NUMBER, Address, Key, slot_of
from rlmetrics._ledger.ledger import Ledger, merged
from rlmetrics._ledger.rules import Labels, label_for
from rlmetrics.reducers.base import RETURNED, THIS_WORKER
from rlmetrics.trees import name_of


class Header(NamedTuple):
    addresses: tuple[Address, ...]
    views: tuple[str | None, ...]
    packed: bytes  # For each key, whether it is in the block of means.
    labels: Labels

    def slots(self) -> Iterator[str]:
        return map(slot_of, self.addresses, self.views)


class Partial:
    """What `Metrics.drain` returns and `Metrics.merge` takes, within one release. It is opaque.

    >>> from rlmetrics import Metrics
    >>> worker, driver = Metrics(), Metrics()
    >>> worker.add({"loss": 0.5})
    >>> partial: Partial = worker.drain()
    >>> driver.merge(partial)
    >>> driver.reduce()
    {'loss': 0.5}
    """

    __slots__ = ("_header", "_means", "_nans", "_others", "_seconds", "_worker")

    _header: Header
    _means: bytes
    _others: list[Any]
    _nans: dict[str, int]
    _worker: int
    _seconds: float

    def __reduce__(self) -> tuple[Any, ...]:
        header = pickle.dumps(tuple(self._header), pickle.HIGHEST_PROTOCOL)
        return _build, (header, self._means, self._others, self._nans, self._worker, self._seconds)

    def __repr__(self) -> str:
        return f"<partial of {len(self._header.views)} keys, for Metrics.merge>"


@functools.lru_cache(maxsize=8)
def _read_header(header: bytes) -> Header:
    return Header(*pickle.loads(header))


def _build(header: Header | bytes, *rest: Any) -> Partial:
    new = Partial()
    new._header = _read_header(header) if isinstance(header, bytes) else header
    new._means, new._others, new._nans, new._worker, new._seconds = rest
    return new


def freeze(ledger: Ledger, labels: Labels, worker: int, seconds: float) -> Partial:
    """Freeze the ledger of `worker`, whose own values take on its identity."""
    keys, signed = ledger.keys.values(), ledger.renamed((RETURNED, worker), (THIS_WORKER, worker))
    means = floats_of([part for key in keys if key.is_mean for part in signed[key.slot]])
    others = [signed[key.slot] for key in keys if not key.is_mean]
    addresses, views = tuple([key.address for key in keys]), tuple([key.view.name for key in keys])
    header = Header(addresses, views, bytes([key.is_mean for key in keys]), labels)
    seconds = ledger.seconds(seconds, worker)
    return _build(header, means.tobytes(), others, dict(ledger.nans), worker, seconds)


Source = tuple[str, Partial]  # With the words that errors use for it.


def thaw(sources: Sequence[Source], keys_at: Callable[[Address, str], dict[str, Key]]) -> Ledger:
    """Merge partials into a new ledger. `keys_at` may refuse a leaf of the named source."""
    ledger, columns = Ledger(), dict[str, list[Any]]()
    for header, run in itertools.groupby(sources, lambda source: source[1]._header):
        wheres, partials = zip(*run)
        for slot, address, column in zip(header.slots(), header.addresses, _columns(partials)):
            if slot not in columns:
                ledger.keys[slot], columns[slot] = keys_at(address, wheres[0])[slot], []
            columns[slot] += column
    for slot, key in ledger.keys.items():
        try:
            ledger.partials[slot] = merged(key, columns[slot], "in a merge")
        except Exception:
            _blame(key, sources)
            raise
    for _, partial in sources:
        ledger.spans[partial._worker] = ledger.spans.get(partial._worker, 0.0) + partial._seconds
        if partial._nans:
            ledger.count(partial._nans.items())
    return ledger


def _columns(run: Sequence[Partial]) -> Iterator[Sequence[Any]]:
    """Each key's partials, from workers with one header. Means come merged."""
    block = np.frombuffer(b"".join([partial._means for partial in run])).reshape(len(run), -1)
    with np.errstate(all="ignore"):
        sums = np.add.reduce(block).tolist()
    means, others = zip(zip(sums[0::2], sums[1::2])), zip(*[partial._others for partial in run])
    return (next(means if is_packed else others) for is_packed in run[0]._header.packed)


def _blame(key: Key, sources: Sequence[Source]) -> None:
    """Merge again, one source at a time, to raise for the one that does not fit."""
    so_far: list[Any] = []
    for where, partial in sources:
        for slot, column in zip(partial._header.slots(), _columns([partial])):
            if slot == key.slot:
                so_far = [merged(key, [*so_far, *column], where)]


def check_same_rules(
    own: tuple[str, Labels], sources: Sequence[Source], shared: Iterable[Address] = ()
) -> None:
    """Raise unless each source's rules are like `own` for its keys and for the `shared` ones."""
    here, rules = own
    for where, header in [(w, p._header) for w, p in sources if p._header.labels != rules]:
        shared = dict.fromkeys(shared)
        for name in (
            name_of(path) for path, kind in (*shared, *header.addresses) if kind == NUMBER
        ):
            if label_for(header.labels, name) != label_for(rules, name):
                raise ValueError(
                    f"{name!r} is reduced by {label_for(rules, name)} {here} but by "
                    f"{label_for(header.labels, name)} {where}. Build both with the same rules."
                )
