"""Pool every rank's partial into one table, if their rules agree."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rlmetrics._ledger.outline import NUMBER
from rlmetrics._ledger.partial import Partial
from rlmetrics._ledger.rules import Labels, label_for
from rlmetrics._ledger.table import Table
from rlmetrics.trees import name_of


def pool(standing: Table, ranks: Sequence[Partial]) -> tuple[dict[Any, Any], Table]:
    """Return the results and their table. Ranks with the same input get the same, errors too."""
    sources = [(f"on rank {rank}", partial) for rank, partial in enumerate(ranks)]
    earlier = [("in earlier intervals", standing.export())] if standing.cells else []
    sides = [(where, partial.header.labels) for where, partial in sources]
    check_same_reducers(sides, [partial for _, partial in earlier + sources])
    total = Table(standing.rules)
    total.absorb(earlier + sources)
    # Standing keys merge first, but do not push in front of this interval's keys in the result.
    runs = itertools.groupby(partial.header.paths for partial in ranks) if earlier else ()
    return total.results(path for paths, _ in runs for path in paths), total


def check_same_reducers(sides: Sequence[tuple[str, Labels]], keys: Iterable[Partial]) -> None:
    """Raise unless the rules of all `sides` agree on the reducer of each number among `keys`."""
    first_where, first = sides[0]
    others = {labels: where for where, labels in reversed(sides) if labels != first}
    if not others:
        return
    numbers = (
        path
        for table in keys
        for path, kind in zip(table.header.paths, table.header.kinds)
        if kind == NUMBER
    )
    for name in map(name_of, dict.fromkeys(numbers)):
        for labels, where in reversed(others.items()):
            if label_for(labels, name) != label_for(first, name):
                raise ValueError(
                    f"{name!r} is reduced by {label_for(first, name)} {first_where} but by "
                    f"{label_for(labels, name)} {where}. Build both with the same rules."
                )
