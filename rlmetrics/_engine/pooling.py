"""Pool every rank's partial into one table."""

import itertools
from collections.abc import Sequence
from typing import Any

from rlmetrics._engine.partial import Partial
from rlmetrics._engine.table import Table, check_same_reducers


def pool(standing: Table, ranks: Sequence[Partial]) -> tuple[dict[Any, Any], Table]:
    """Return the results and their table. Ranks with the same input get the same, errors too."""
    sources = [(f"on rank {rank}", partial) for rank, partial in enumerate(ranks)]
    earlier = [("in earlier intervals", standing.export())] if standing.cells else []
    sides = [(where, partial.header.labels) for where, partial in sources]
    check_same_reducers(sides, [partial for _, partial in earlier + sources])
    total = Table(standing.rules)
    total.absorb(earlier + sources)
    # Standing keys merge first, but do not push in front of this interval's keys in the result.
    first = itertools.chain(
        *[paths for paths, _ in itertools.groupby(p.header.paths for p in ranks)]
    )
    return total.results(first if earlier else ()), total
