"""Pool the ledgers of all ranks. Ranks with the same input get the same results, or errors."""

import itertools
from collections.abc import Sequence

from rlmetrics._ledger.keys import Address, ClashError, Key, Outline, keys_at
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.partial import Partial, check_same_rules, thaw
from rlmetrics._ledger.rules import Rules


class Pool:
    """Remembers the last keys that it found free of clashes, since most intervals repeat them."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._fitting: set[str] = set()
        self._keys: dict[Address, dict[str, Key]] = {}

    def gather(self, standing: Ledger, ranks: Sequence[Partial] | Ledger) -> Ledger:
        """Return one ledger for the interval, which fits `standing`. A lone rank gives its own."""
        if isinstance(ranks, Ledger):
            total, seen = ranks, [("on rank 0", ranks.keys)]
        else:
            sources = [(f"on rank {rank}", partial) for rank, partial in enumerate(ranks)]
            first = "on rank 0", ranks[0]._header.labels
            sent = (address for partial in ranks for address in partial._header.addresses)
            stands = (key.address for key in standing.keys.values())
            check_same_rules(first, sources, itertools.chain(stands, sent))
            seen, used = [], {}

            def keys_of(address: Address, where: str) -> dict[str, Key]:
                keys = used[address] = self._keys.get(address) or keys_at(self._rules, address)
                seen.append((where, keys))
                return keys

            total, self._keys = thaw(sources, keys_of), used
        if not (self._fitting.issuperset(total.keys) and self._fitting.issuperset(standing.keys)):
            outline = Outline()
            try:
                for where, keys in [("in earlier intervals", standing.keys), *seen]:
                    for key in keys.values():
                        outline.claim_key(key, where)
            except ClashError as error:
                raise ValueError(*error.args) from None
            self._fitting = {*standing.keys, *total.keys}
        return total
