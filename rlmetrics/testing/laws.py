"""The laws of reducers and communicators, as checks that raise `AssertionError`."""

import json
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._base.checks import describe
from rlmetrics._base.codec import decode, encode
from rlmetrics.comm.protocol import Communicator
from rlmetrics.reducers.base import Reducer


def check_communicator(comm: Communicator) -> None:
    """Check rank order, and that exact and large payloads of uneven size arrive whole.

    Collective: every rank must call it. It makes three allgathers, and judges them afterwards.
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


def check_reducer(reducer: Reducer) -> None:
    """Check identity, associativity, split invariance, purity and the state round trip.

    It uses seeded positive, negative and integer values, with and without weights.
    """
    if not isinstance(reducer, Reducer):
        raise TypeError(f"reducer must be an instance of Reducer, got {describe(reducer)}.")
    for values, weights, cuts in _batches():
        _check_batch(reducer, values, weights, cuts)


def _batches() -> Iterator[tuple[Array, Array | None, tuple[int, int]]]:
    random = np.random.default_rng(0)
    for size in (3, 4, 7, 20, 150, 3000):
        for values in (random.normal(1, 3, size), random.integers(-5, 9, size)):
            for weights in (None, random.uniform(0.1, 4, size)):
                first, second = sorted(random.choice(size - 1, 2, replace=False) + 1)
                yield values, weights, (first, second)
                yield -np.abs(values) - 1, weights, (first, second)
                yield np.abs(values) + 1, weights, (first, second)


def _check_batch(
    reducer: Reducer, values: Array, weights: Array | None, cuts: tuple[int, int]
) -> None:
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
    pieces = zip(np.split(values, cuts), [None] * 3 if weights is None else np.split(weights, cuts))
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
