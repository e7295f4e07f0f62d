"""Reduce the results of several towers in one call."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlmetrics._base.arrays import Values
from rlmetrics._base.checks import as_list, in_context
from rlmetrics._ledger.book import Book
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.partial import Partial, freeze
from rlmetrics._ledger.pooling import Pool
from rlmetrics._ledger.rules import Rule, Rules
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve
from rlmetrics.reducers.concat import Concat
from rlmetrics.trees import Tree

_TOWER_DEFAULTS = {"td_error": Concat()}


def reduce_towers(
    towers: Iterable[Tree],
    *,
    weights: Iterable[Values | None] | None = None,
    rules: Mapping[str, Rule] | None = None,
    comm: Communicator | None = None,
) -> dict[Any, Any]:
    """Return what `Metrics` gives after one `add` for each tower, with `td_error` concatenated.

    `weights` has one weight for each tower. Collective: one allgather.

    >>> reduce_towers([{"loss": 1, "td_error": [1, 2]}, {"loss": 3, "td_error": [3]}])
    {'loss': 2.0, 'td_error': array([1, 2, 3])}
    """
    own_rules: list[Rules] = []  # Built inside the collective, so that bad rules fail every rank.

    def prepare() -> Partial:
        own_rules.append(Rules(rules, _TOWER_DEFAULTS))
        trees = as_list("towers", towers)
        shares = [None] * len(trees) if weights is None else as_list("weights", weights)
        if len(shares) != len(trees):
            raise ValueError(
                f"weights must have one for each of {len(trees)} towers, got {len(shares)}."
            )
        book = Book(own_rules[0], resolve(comm))
        for index, (tree, weight) in enumerate(zip(trees, shares)):
            try:
                book.add(tree, weight, None)
            except (TypeError, ValueError) as error:
                raise in_context(f"Tower {index}", error) from error
        ledger = book.fold()
        for names, why in ledger.faults.items():
            raise ValueError(f"The tower with {names}: {why}")
        return freeze(ledger, book.rules.labels, resolve(comm).rank + 1, 0.0)

    ranks = exchange(comm, "reduce_towers", prepare)
    return Ledger().settle(Pool(own_rules[0]).gather(Ledger(), ranks), 0.0)[0]
