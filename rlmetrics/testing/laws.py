"""The laws of reducers and communicators, as checks that raise `AssertionError`."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, Values, as_array, as_floats, widen
from rlmetrics._base.checks import describe
from rlmetrics._engine.states import decode, encode
from rlmetrics.comm.protocol import Communicator
from rlmetrics.metrics import Metrics
from rlmetrics.reducers.base import Reducer

_SAMPLE_SIZES = (3, 4, 7, 20, 150, 3000)
_ROUNDING = 1e-9
_MAY_BE_ROUNDED = (float, np.floating, np.ndarray)

# Values, their weights, and the two places at which they are cut into three parts.
_Sample = tuple[Array, Array | None, list[int]]


def check_communicator(comm: Communicator) -> None:
    """Check a communicator of your own. Collective: three allgathers.

    Payloads must arrive in rank order, exact to the last bit, and whole when they are large and of
    uneven size. All three are sent before any is judged, so a failure leaves no rank waiting.

    Args:
        comm: This rank's communicator.

    Raises:
        AssertionError: With the law that is broken.

    >>> from rlmetrics.testing import run_ranks
    >>> run_ranks(check_communicator, 2)
    [None, None]
    """
    if not (isinstance(comm, Communicator) and 0 <= comm.rank < comm.size):
        raise AssertionError(f"{comm!r} must have allgather, and a rank from 0 to its size - 1.")
    received = {law: comm.allgather(payload) for law, payload in _payloads(comm.rank).items()}
    sent = [_payloads(rank) for rank in range(comm.size)]
    for law, items in received.items():
        wanted = [payloads[law] for payloads in sent]
        if not _same(items, wanted, tolerance=0.0):
            raise AssertionError(f"{comm!r} breaks the law of {law}: got {describe(items)}.")


def _payloads(rank: int) -> dict[str, object]:
    """What a rank sends for each law."""
    uneven_length = 9_000 + 70_001 * (rank % 3)
    return {
        "rank order": rank,
        "exact payloads": {"a": [0.1 + rank, 2**70 + rank, None, "é"], "b": np.arange(3) / 7},
        "large, uneven payloads": np.random.default_rng(rank).bytes(uneven_length),
    }


def check_reducer(reducer: Reducer, values: Values | None = None) -> None:
    """Check a reducer of your own against the laws that make its result independent of the split.

    The laws are identity, associativity, split invariance, purity, the state round trip, and that
    `Metrics` gives what the four methods do. They are tried on seeded values, with and without
    weights.

    Args:
        reducer: An instance of your subclass of `Reducer`.
        values: Numbers to draw from, of any shape and with no NaN, for a reducer that does not
            take all numbers. None means positive, negative and integer values.

    Raises:
        AssertionError: With the law that is broken.

    >>> from rlmetrics import Max
    >>> check_reducer(Max(), values=[0.1, 0.5, 0.9])
    """
    if not isinstance(reducer, Reducer):
        raise TypeError(f"reducer must be an instance of Reducer, got {describe(reducer)}.")
    domain = None if values is None else _read_domain(values)
    for sample in _samples(domain):
        _ReducerLaws(reducer, sample).check()


def _read_domain(values: Values) -> Array:
    domain = widen(as_array("values", values)).reshape(-1)
    if domain.size == 0 or np.isnan(as_floats(domain)).any():
        raise ValueError(
            f"values must hold at least one number, and no NaN, got {describe(values)}."
        )
    return domain


def _samples(domain: Array | None) -> Iterator[_Sample]:
    random = np.random.default_rng(0)
    for size in _SAMPLE_SIZES:
        floats = random.normal(1, 3, size)
        integers = random.integers(-5, 9, size)
        for signed in (floats, integers):
            for weights in (None, random.uniform(0.1, 4, size)):
                # Two different places from 1 to `size - 1`, so that no part is empty.
                cuts = sorted(random.choice(size - 1, 2, replace=False) + 1)
                if domain is None:
                    positive = np.abs(signed) + 1
                    yield signed, weights, cuts
                    yield -positive, weights, cuts
                    yield positive, weights, cuts
                else:
                    yield random.choice(domain, size), weights, cuts


class _ReducerLaws:
    """The laws of one reducer on one sample. Each call of its methods also checks their purity."""

    def __init__(self, reducer: Reducer, sample: _Sample) -> None:
        self._reducer = reducer
        self._values, self._weights, cuts = sample
        weights = [None] * 3 if self._weights is None else np.split(self._weights, cuts)
        self._parts = list(zip(np.split(self._values, cuts), weights))

    def check(self) -> None:
        whole = self._call("partial", self._values, self._weights)
        first, second, third = [self._call("partial", *part) for part in self._parts]

        self._call("result", self._reducer.empty())
        self._require_same("identity", self._merge(self._reducer.empty(), whole), whole)
        self._require_same("identity", self._merge(whole, self._reducer.empty()), whole)

        from_the_left = self._merge(self._merge(first, second), third)
        from_the_right = self._merge(first, self._merge(second, third))
        self._require_same("associativity", from_the_right, from_the_left)

        self._require_same("split invariance", from_the_left, whole)
        if self._weights is None:
            with_weights_of_one = self._call("partial", self._values, np.ones(len(self._values)))
            self._require_same("split invariance", with_weights_of_one, whole)

        saved = decode(json.loads(json.dumps(self._encode(first))))
        sent = pickle.loads(pickle.dumps(second))
        restored = self._merge(self._merge(saved, sent), third)
        self._require_same("the state round trip", restored, from_the_left)

        self._check_through_metrics(wanted=self._reducer.result(from_the_left))

    def _check_through_metrics(self, wanted: object) -> None:
        now = 0  # Both clocks read this variable.
        driver = Metrics({"x": self._reducer}, clock=lambda: now)
        worker = Metrics({"x": self._reducer}, clock=lambda: now)
        for values, weights in self._parts:
            worker.add({"x": values}, weight=weights)
            driver.merge(worker.drain())
        now = 1  # Over one second, a rate is its sum.
        got = driver.reduce()["x"]
        if not _same(got, wanted, _ROUNDING):
            raise self._broken("agreement with Metrics", f"{got!r} is not {wanted!r}")

    def _require_same(self, law: str, partial: object, reference: object) -> None:
        got = self._call("result", partial)
        wanted = self._call("result", reference)
        if not _same(got, wanted, _ROUNDING):
            raise self._broken(law, f"{got!r} is not {wanted!r}, for {describe(self._values)}")

    def _merge(self, left: object, right: object) -> object:
        return self._call("merge", left, right)

    def _call(self, method: str, *arguments: object) -> object:
        before = self._encode(arguments)
        outcome = getattr(self._reducer, method)(*arguments)
        if self._encode(arguments) != before:
            raise self._broken("purity", f"{method} changes its input")
        return outcome

    def _encode(self, partial: object) -> object:
        try:
            return encode(partial)
        except TypeError as error:
            raise self._broken("the state round trip", str(error).rstrip(".")) from None

    def _broken(self, law: str, detail: str) -> AssertionError:
        return AssertionError(f"{self._reducer!r} breaks the law of {law}: {detail}.")


def _same(left: Any, right: Any, tolerance: float) -> bool:
    """Compare nested values of any type. NaN equals NaN, and floats may differ by `tolerance`."""
    if isinstance(left, dict) and isinstance(right, dict):
        if left.keys() != right.keys():
            return False
        return all(_same(left[key], right[key], tolerance) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return _same(dict(enumerate(left)), dict(enumerate(right)), tolerance)
    if not (isinstance(left, _MAY_BE_ROUNDED) and isinstance(right, _MAY_BE_ROUNDED)):
        return bool(np.all(left == right))
    if np.shape(left) != np.shape(right):
        return False
    return bool(np.allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=True))
