"""The laws of reducers and communicators, as checks that raise `AssertionError`."""

import json
import pickle
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, Values, as_array, widen
from rlmetrics._base.checks import describe
from rlmetrics._stateful.codec import decode, encode
from rlmetrics.comm.protocol import Communicator
from rlmetrics.metrics import Metrics
from rlmetrics.reducers.base import Reducer


def check_communicator(comm: Communicator) -> None:
    """Check rank order, and that exact and large payloads of uneven size arrive whole.

    Collective: every rank must call it. It makes three allgathers, and judges them afterwards.

    >>> from rlmetrics.testing import run_ranks
    >>> run_ranks(check_communicator, 2)
    [None, None]
    """
    if not (isinstance(comm, Communicator) and 0 <= comm.rank < comm.size):
        raise AssertionError(f"{comm!r} must have allgather, and a rank from 0 to its size - 1.")

    def payloads(rank: int) -> dict[str, Any]:
        return {
            "rank order": rank,
            "exact payloads": {"a": [0.1 + rank, 2**70 + rank, None, "é"], "b": np.arange(3) / 7},
            "large, uneven payloads": np.random.default_rng(rank).bytes(rank % 3 * 70_001 + 9_000),
        }

    received = {law: comm.allgather(payload) for law, payload in payloads(comm.rank).items()}
    everyone = [payloads(rank) for rank in range(comm.size)]
    for law, items in received.items():
        if not _same(items, [sent[law] for sent in everyone], 0.0):
            raise AssertionError(f"{comm!r} breaks the law of {law}: got {describe(items)}.")


def check_reducer(reducer: Reducer, values: Values | None = None) -> None:
    """Check identity, associativity, split invariance, purity, the state round trip, and that
    `Metrics` gives what the four methods do.

    It uses seeded positive, negative and integer values, with and without weights. For a reducer
    with a narrower domain, pass `values` to draw from.

    >>> from rlmetrics import Max
    >>> check_reducer(Max(), values=[0.1, 0.5, 0.9])
    """
    if not isinstance(reducer, Reducer):
        raise TypeError(f"reducer must be an instance of Reducer, got {describe(reducer)}.")
    domain = None if values is None else widen(as_array("values", values)).reshape(-1)
    if domain is not None and not (len(domain) and (domain == domain).all()):
        raise ValueError(
            f"values must hold at least one number, and no NaN, got {describe(values)}."
        )
    random = np.random.default_rng(0)
    for size in (3, 4, 7, 20, 150, 3000):
        for base in (random.normal(1, 3, size), random.integers(-5, 9, size)):
            for weights in (None, random.uniform(0.1, 4, size)):
                cuts = sorted(random.choice(size - 1, 2, replace=False) + 1)
                batches = [base, -np.abs(base) - 1, np.abs(base) + 1]
                for batch in batches if domain is None else [random.choice(domain, size)]:
                    _check_batch(reducer, batch, weights, cuts)


def _check_batch(reducer: Reducer, values: Array, weights: Array | None, cuts: list[int]) -> None:
    def require(law: str, holds: bool, detail: str) -> None:
        if not holds:
            raise AssertionError(f"{reducer!r} breaks the law of {law}: {detail}.")

    def pure(method: str, *arguments: Any) -> Any:
        before = encoded(arguments)
        outcome = getattr(reducer, method)(*arguments)
        require("purity", before == encoded(arguments), f"{method} changes its input")
        return outcome

    def agree(law: str, *partials: Any) -> None:
        got, wanted = (pure("result", p) for p in partials)
        require(law, _same(got, wanted, 1e-9), f"{got!r} is not {wanted!r}, for {describe(values)}")

    def encoded(partial: Any) -> Any:
        try:
            return encode(partial)
        except TypeError as error:
            raise AssertionError(f"{reducer!r} breaks the state round trip: {error}") from None

    whole = pure("partial", values, weights)
    shares = [None] * 3 if weights is None else np.split(weights, cuts)
    pieces = list(zip(np.split(values, cuts), shares))
    a, b, c = (pure("partial", *piece) for piece in pieces)
    pure("result", reducer.empty())
    agree("identity", pure("merge", reducer.empty(), whole), whole)
    agree("identity", pure("merge", whole, reducer.empty()), whole)
    from_the_left = pure("merge", pure("merge", a, b), c)
    agree("associativity", pure("merge", a, pure("merge", b, c)), from_the_left)
    agree("split invariance", from_the_left, whole)
    if weights is None:
        agree("split invariance", pure("partial", values, np.ones(len(values))), whole)
    saved = decode(json.loads(json.dumps(encoded(a))))
    sent = pickle.loads(pickle.dumps(b))
    agree("the state round trip", pure("merge", pure("merge", saved, sent), c), from_the_left)
    now = 0
    driver, worker = (Metrics({"x": reducer}, clock=lambda: now) for _ in range(2))
    for piece, share in pieces:
        worker.add({"x": piece}, weight=share)
        driver.merge(worker.drain())
    now = 1  # Over one second, a rate is its sum.
    got, wanted = driver.reduce()["x"], reducer.result(from_the_left)
    require("agreement with Metrics", _same(got, wanted, 1e-9), f"{got!r} is not {wanted!r}")


def _same(left: Any, right: Any, tolerance: float) -> bool:
    """Compare nested values. NaN equals NaN, and floats may differ by `tolerance`."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(
            _same(left[k], right[k], tolerance) for k in left
        )
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(_same(a, b, tolerance) for a, b in zip(left, right))
    if not all(isinstance(side, float | np.floating | np.ndarray) for side in (left, right)):
        return bool(np.all(left == right))
    if np.shape(left) != np.shape(right):
        return False
    return bool(np.allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=True))
