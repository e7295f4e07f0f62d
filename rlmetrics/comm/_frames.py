"""Allgather objects of any size over a transport that only gathers bytes of equal length.

A message is its length and then a pickle. It travels in frames, one for each round of the
transport, and ranks with less to send pad theirs with zeros, which `pickle.loads` ignores.
"""

import pickle
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Gather = Callable[[Bytes], Bytes]

_HEADER_SIZE = 8
# Large enough that a few hundred keys travel with their length, in one round.
_FIRST_FRAME = 1 << 13
# Bounds the device memory that a round takes, and keeps counts within 32 bits.
_LARGEST_FRAME = 1 << 26


def allgather_framed(gather: Gather, obj: object) -> list[Any]:
    """Gather `obj` through `gather`, which maps bytes of shape (n,) to shape (ranks, n)."""
    body = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    header = (_HEADER_SIZE + len(body)).to_bytes(_HEADER_SIZE, "little")
    messages = _gather_past_ctrl_c(gather, np.frombuffer(header + body, np.uint8))
    return [pickle.loads(message.data) for message in messages[:, _HEADER_SIZE:]]


def _gather_past_ctrl_c(gather: Gather, message: Bytes) -> Bytes:
    """Handle a first Ctrl-C only after the last round. A second one is handled at once.

    If a rank left between two rounds, its next first frame would meet the others' second. No other
    signal is held back, because setting a handler removes any native one that lies on top of it,
    such as JAX's for pre-emption on SIGTERM.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return _gather_rounds(gather, message)  # No handler can run on this thread.
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(frame)
        signal.signal(number, handler)

    try:
        signal.signal(signal.SIGINT, hold)
        return _gather_rounds(gather, message)
    finally:
        if signal.getsignal(signal.SIGINT) is hold:  # A handler that ran may have set another.
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held[0])


def _gather_rounds(gather: Gather, message: Bytes) -> Bytes:
    """Later sizes follow from the first round alone, so ranks need no history to agree on them."""
    first_frames = gather(_frame(message, _FIRST_FRAME))
    longest = max(int.from_bytes(frame[:_HEADER_SIZE].data, "little") for frame in first_frames)
    rounds = [first_frames]
    sent = _FIRST_FRAME
    while sent < longest:
        power_of_two = 1 << (longest - sent - 1).bit_length()  # JAX compiles once for each shape.
        size = min(max(power_of_two, _FIRST_FRAME), _LARGEST_FRAME)
        rounds.append(gather(_frame(message[sent:], size)))
        sent += size
    return np.hstack(rounds)


def _frame(rest: Bytes, size: int) -> Bytes:
    frame = np.zeros(size, np.uint8)
    frame[: len(rest)] = rest[:size]
    return frame
