"""One worker's values: the interval's ledger, the standing one, and what is known of their keys."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rlmetrics._base.shares import Share, any_away
from rlmetrics._ledger import layouts
from rlmetrics._ledger.batches import PLAIN, Weight, check_step, check_weight
from rlmetrics._ledger.entries import Call, read_waiting
from rlmetrics._ledger.fold import fold
from rlmetrics._ledger.keys import NOTHING, NUMBER, TEXT, ClashError, Known, Leaf
from rlmetrics._ledger.ledger import Ledger
from rlmetrics._ledger.partial import Source, thaw
from rlmetrics._ledger.rules import Rules
from rlmetrics._ledger.tape import CALL, LOAD, PARTS, STRIDE
from rlmetrics._ledger.waiting import (
    Waiting,
    describe_call,
    fetch,
    hold,
    must_wait,
    read_weight,
    weight_of,
)
from rlmetrics.comm.protocol import Communicator
from rlmetrics.reducers.base import NO_STEP, RETURNED
from rlmetrics.trees import leaves as leaves_of

T = TypeVar("T")

_BLOCK = 3 << 16  # The load of a tape at which it is folded.
_LOAD_PER_KEY = 256  # With many keys, a longer block keeps the cost for each key small.
_MOST_WAITING_CALLS, _MOST_WAITING_BYTES = 1024, 64 << 20
_MOST_FAULTS = 8
_SPARE_LEAVES = 4096  # How many more may be known than twice those in use.


class Book:
    """A call that fails changes nothing, and one that is interrupted is whole or undone."""

    def __init__(self, rules: Rules, comm: Communicator) -> None:
        self.rules, self._comm = rules, comm
        self.ledger, self.standing = Ledger(), Ledger()
        self.known = Known(rules)
        self._limit, self._folded = _BLOCK, 0

    def add(self, tree: Any, weight: Any, step: Any) -> None:
        """This is the hot path, which is why it is written out so."""
        ledger, known = self.ledger, self.known
        if ledger.load >= self._limit:
            self._make_room()
        if step is None:
            step = NO_STEP
        elif type(step) is not int or not NO_STEP < step < 1 << 63:
            step = check_step(step)
        if weight is not None:
            weight = check_weight(weight) if type(weight) in PLAIN else read_weight(weight)
            if type(weight) is not float:
                return self._add_plainly(tree, weight, step)
        if type(tree) is not dict:
            return self._add_plainly(tree, weight, step)
        keys = [*tree]
        try:
            expected, codes, read, rest = known.latest[keys[0]]
            if keys != expected:  # Known keys in a new order need no walk.
                codes, rest = b"".join(map(known.float_code, keys)), None
                read = layouts.read_floats(len(keys))
                if expected is None or not ledger.load:  # Now and then, in case this order stays.
                    known.latest[keys[0]] = keys, codes, read, rest
            numbers = read(tree.values())
        except layouts.MISFITS:
            numbers = None
        if numbers is None:
            # Weight 0 makes a string a None, which no layout may learn.
            found = None if weight == 0 else layouts.find(known, tree, self._walk)
            if found is None or self.known is not known:
                return self._add_plainly(tree, weight, step)
            (codes, _, rest), numbers = found
        if rest:
            return self._record(codes, numbers[0], numbers[1], rest, weight, step)
        load = len(numbers) + CALL
        ledger.load += load
        ledger.tape += codes, numbers, weight, step, None, load

    def _add_plainly(self, tree: Any, weight: Any, step: int) -> None:
        leaves, row = self._walk(tree, weight)
        (codes, rest), numbers = layouts.blank(leaves), bytes(8 * len(row))
        if not getattr(weight, "shape", ()):  # Else the leaves have no plain numbers.
            with contextlib.suppress(*layouts.MISFITS):  # Such as an integer beyond int64.
                packed, read, others = layouts.learn(leaves, row)
                codes, rest, numbers = packed, others, read(row)[0] if others else read(row)
        self._record(codes, numbers, row, rest, weight, step)

    def _record(
        self, codes: bytes, numbers: bytes, row: Any, rest: Any, weight: Any, step: int
    ) -> None:
        ledger, waits = self.ledger, False
        call = Call(ledger, self.standing, self.known)
        if type(weight) is Share or any_away(row):
            waiting = describe_call(rest, row, weight, self._comm)
            # A user's reducer runs now, so that the call with the bad value is the one that raises.
            waits = must_wait(waiting) and all(leaf.built_in for _, leaf in rest)
            if not waits:
                (waiting,) = fetch([waiting])
                row, weight = waiting.values, weight_of(waiting)
        if waits:
            call.check_shares(waiting)
            waiting, load = hold(waiting)
            entry: Any = codes, numbers, None, step, waiting, len(numbers) + load
            self._make_room()
        else:
            entry = call.entry(codes, numbers, row, rest, weight, step)
        ledger.partials |= call.partials
        ledger.shapes |= call.shapes
        ledger.waiting += waits
        ledger.load += entry[LOAD]
        ledger.tape += entry

    def _make_room(self) -> None:
        """Fold the tape. While calls wait for a device, only past a bound, and the older half."""
        ledger = self.ledger
        if not ledger.waiting:
            if ledger.load >= self._limit:
                self.fold()
            return
        # An entry takes about 40 bytes for each of its items.
        while ledger.waiting >= _MOST_WAITING_CALLS or (
            ledger.load + 40 * len(ledger.tape) >= _MOST_WAITING_BYTES
        ):
            self.fold(max(len(ledger.tape) // STRIDE // 2, 1))

    def _walk(self, tree: Any, weight: Weight) -> tuple[list[Leaf], list[Any]]:
        """The plain path to the leaves of a call and their values."""
        found = leaves_of(tree)
        text = NOTHING if type(weight) is float and not weight else TEXT
        addresses = [
            (path, NOTHING if value is None else text if isinstance(value, str) else NUMBER)
            for path, value in found
        ]
        leaves = self._claiming(lambda known: [known.leaf(a, "in this call") for a in addresses])
        return leaves, [value for _, value in found]

    def _claiming(self, claim: Callable[[Known], T]) -> T:
        """Claim keys. What they clash with may be out of use, so forget that and try again."""
        try:
            return claim(self.known)
        except ClashError:
            self.forget()
        try:
            return claim(self.known)
        except ClashError as error:
            raise ValueError(*error.args) from None

    def forget(self) -> None:
        """Know only the keys that are in use."""
        self.fold()
        self.known = Known(self.rules, [*self.standing.keys.values(), *self.ledger.keys.values()])

    def fold(self, calls: int | None = None) -> Ledger:
        """Return the interval's ledger, with the oldest `calls` in it, or everything so far."""
        ledger = self.ledger
        if not ledger.tape:
            return ledger
        tape = ledger.tape if calls is None else ledger.tape[: calls * STRIDE]
        items, load = len(tape), ledger.load if calls is None else sum(tape[LOAD::STRIDE])
        waiting, faults = 0, dict[str, str]()
        if ledger.waiting:
            waiting = sum(type(parts) is Waiting for parts in tape[PARTS::STRIDE])
            tape, faults = read_waiting(tape, self.known)
        changes = fold(tape, self.known, ledger) if tape else Ledger()
        changes.faults = faults if len(ledger.faults) < _MOST_FAULTS else {}
        if load >= self._limit and not waiting:
            # A fold copies whole windows, so it must take in about as much as they hold.
            self._folded += load
            keeps = max([0, *(k.traits.keeps for k in changes.keys.values() if k.traits.ordered)])
            held = int(min(8 * keeps, self._folded)) // 2
            self._limit = max(_BLOCK, _LOAD_PER_KEY * len(changes.keys), held)
        ledger.commit(changes, items, load, waiting)
        return ledger

    def merge(self, sources: Sequence[Source], worker: int) -> None:
        """Merge partials in, all or none. Some of their values may be `worker`'s own."""
        new = self._claiming(lambda known: thaw(sources, lambda *at: known.leaf(*at).keys))
        new.partials = new.renamed((worker, RETURNED))
        self._absorb(new)

    def _absorb(self, new: Ledger) -> None:
        for slot, key in new.keys.items():
            self.standing.check_rows(key, new.partials[slot])
        ledger = self.fold()
        ledger.shapes = {}  # They are those of rows on the tape, which is empty.
        ledger.commit(ledger.changes_for(new))

    def behind(self, earlier: Ledger) -> tuple["Book", list[Exception]]:
        """A book with `earlier` before this interval, and the errors of keys that did not fit."""
        book, mine, refusals = Book(self.rules, self._comm), self.fold(), []
        book.ledger, book.standing = earlier.copy(), self.standing
        book.forget()
        for address, keys in itertools.groupby(mine.keys.values(), lambda key: key.address):
            one = Ledger()
            one.keys = {key.slot: key for key in keys}
            one.partials = {slot: mine.partials[slot] for slot in one.keys}
            try:
                name = book.known.leaf(address, "during a failed reduce").name
                one.count([(name, mine.nans.get(name, 0) * (address[1] == NUMBER))])
                book._absorb(one)
            except Exception as error:
                refusals.append(error)
        book.ledger.faults |= mine.faults
        book.ledger.spans = {
            w: mine.spans.get(w, 0.0) + earlier.spans.get(w, 0.0)
            for w in earlier.spans | mine.spans
        }
        return book, refusals

    def prepare_for(self, standing: Ledger, ended: Ledger) -> None:
        """Learn the keys that are about to stand, and keep what is known within bounds."""
        in_use = len(standing.keys) + len(ended.keys)
        too_many = len(self.known.by_index) > 2 * in_use + _SPARE_LEAVES
        new = standing.keys.keys() != self.standing.keys.keys()
        if too_many or (new and not self.known.admit(standing.keys.values())):
            self.forget()
            self.known.admit(standing.keys.values())
