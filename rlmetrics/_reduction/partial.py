"""A ledger on its way from one worker to another.

A `Partial` is a whole ledger, as users see it. The `partials` inside are the reducers' own.
"""

import functools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlmetrics._base.plain_tuples import without_names
from rlmetrics._engine.rules import NUMBER, Key, Names
from rlmetrics._reduction.ledger import Ledger, merge, with_worker_renamed
from rlmetrics._reduction.rules import Labels, Rules, label_for
from rlmetrics.reducers.base import MERGED_BACK, THIS_WORKER


class Partial:
    """The values that `Metrics.drain` takes out and `Metrics.merge` puts in.

    It is opaque and never changes. Its pickle is for processes with the same release of rlmetrics;
    to store values, use `Metrics.state_dict`.

    >>> from rlmetrics import Metrics
    >>> worker, driver = Metrics(), Metrics()
    >>> worker.add({"loss": 0.5})
    >>> partial: Partial = worker.drain()
    >>> driver.merge(partial)
    >>> driver.reduce()
    {'loss': 0.5}
    """

    __slots__ = ("_labels", "_ledger")

    def __init__(self, _ledger: Ledger = Ledger(), _labels: Labels = ()) -> None:  # noqa: B008
        self._ledger = _ledger
        self._labels = _labels

    def __reduce__(self) -> tuple[Any, ...]:
        ledger = self._ledger
        keys = [tuple(key) for key in ledger.partials]
        header = pickle.dumps((keys, self._labels), pickle.HIGHEST_PROTOCOL)
        partials = [without_names(partial) for partial in ledger.partials.values()]
        return _unpickle, (header, partials, ledger.nans, ledger.seconds)

    def __repr__(self) -> str:
        return f"<partial of {len(self._ledger.partials)} keys, for Metrics.merge>"


def _unpickle(
    header: bytes, partials: list[Any], nans: Mapping[str, int], seconds: Mapping[int, float]
) -> Partial:
    keys, labels = _read_header(header)
    return Partial(Ledger(dict(zip(keys, partials)), nans, seconds), labels)


@functools.lru_cache(maxsize=8)
def _read_header(header: bytes) -> tuple[list[Key], Labels]:
    """Most workers send the same keys and rules, which are then unpickled only once."""
    keys, labels = pickle.loads(header)
    return [Key(*key) for key in keys], labels


def pack(rules: Rules, ledger: Ledger, worker: int, seconds: float) -> Partial:
    """The ledger of an interval of `seconds`, with its own values under the number `worker`."""
    renamed = with_worker_renamed(rules, ledger, [MERGED_BACK, THIS_WORKER], worker)
    own_seconds = seconds + ledger.seconds.get(worker, 0.0)
    longest = max(own_seconds, ledger.longest_seconds())
    return Partial(Ledger(renamed.partials, ledger.nans, {worker: longest}), rules.labels)


class Source(NamedTuple):
    """A partial that has arrived."""

    where: str  # The words that errors use for it, such as "on rank 2".
    partial: Partial


def pool(rules: Rules, carried: Ledger, ranks: Sequence[Partial]) -> Ledger:
    """The one ledger of all ranks. Every rank gets the same, or the same error."""
    sources = [Source(f"on rank {rank}", partial) for rank, partial in enumerate(ranks)]
    keys_by_source = [("in earlier intervals", list(carried.partials)), *new_keys(sources)]
    all_keys = [key for _, keys in keys_by_source for key in keys]
    for source in sources:
        check_same_rules(ranks[0]._labels, "on rank 0", source, all_keys)
    total = unpack(rules, sources)
    Names().claim_all(keys_by_source)
    return total


def unpack(rules: Rules, sources: Sequence[Source]) -> Ledger:
    """Merge partials that were made under the same rules."""
    ledgers = [source.partial._ledger for source in sources]
    return merge(rules, ledgers, [source.where for source in sources])


def new_keys(sources: Sequence[Source]) -> Iterator[tuple[str, list[Key]]]:
    """Each source's `where`, with the keys that no source before it had."""
    seen: set[Key] = set()
    for where, partial in sources:
        keys = partial._ledger.partials
        if not seen.issuperset(keys):
            yield where, [key for key in keys if key not in seen]
            seen.update(keys)


def check_same_rules(
    labels: Labels, here: str, source: Source, keys: Iterable[Key] | None = None
) -> None:
    """Raise unless the source's rules agree with `labels` on `keys`, by default its own keys."""
    theirs = source.partial._labels
    if theirs == labels:
        return
    if keys is None:
        keys = source.partial._ledger.partials
    for key in keys:
        own_label = label_for(labels, key.path)
        their_label = label_for(theirs, key.path)
        if key.kind == NUMBER and own_label != their_label:
            raise ValueError(
                f"{key.name!r} is reduced by {own_label} {here} but by {their_label} "
                f"{source.where}. Build both with the same rules."
            )
