"""Allgather objects of any size over a transport that only gathers bytes of equal length.

A message is its length and then a pickle. It travels in frames, one for each round of the
transport, and ranks with less to send pad theirs with zeros.
"""

import contextlib
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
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
    message = _encode(obj)
    # If a rank left between two rounds, its next first frame would meet the others' second.
    with signals_postponed():
        rounds = _gather_rounds(gather, message)
    return [_decode(np.concatenate(frames)) for frames in zip(*rounds)]


def _gather_rounds(gather: Gather, message: Bytes) -> list[Bytes]:
    """Later sizes follow from the first round alone, so ranks need no history to agree on them."""
    first_frames = gather(_frame(message, 0, _FIRST_FRAME))
    longest = max(_length(frame) for frame in first_frames)
    rounds = [first_frames]
    sent = _FIRST_FRAME
    while sent < longest:
        size = _frame_size(longest - sent)
        rounds.append(gather(_frame(message, sent, size)))
        sent += size
    return rounds


def _frame_size(remaining: int) -> int:
    """A power of two, because JAX compiles once for each shape."""
    power_of_two = 1 << (remaining - 1).bit_length()
    return min(max(power_of_two, _FIRST_FRAME), _LARGEST_FRAME)


def _frame(message: Bytes, start: int, size: int) -> Bytes:
    frame = np.zeros(size, np.uint8)
    piece = message[start : start + size]
    frame[: len(piece)] = piece
    return frame


def _encode(obj: object) -> Bytes:
    body = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    header = len(body).to_bytes(_HEADER_SIZE, "little")
    return np.frombuffer(header + body, np.uint8)


def _length(message: Bytes) -> int:
    """The length of a message with its header, read from its start."""
    return _HEADER_SIZE + int.from_bytes(message[:_HEADER_SIZE].tobytes(), "little")


def _decode(padded: Bytes) -> Any:
    return pickle.loads(padded[_HEADER_SIZE : _length(padded)].data)


_Handler = Callable[[int, FrameType | None], object]

_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """Run the handler of a signal that comes during the block, such as Ctrl-C's, after it.

    The same signal a second time is handled at once, so that a user can leave a block that hangs.
    """
    handlers = _python_handlers()
    postponed: dict[int, FrameType | None] = {}
    # A handler may raise while the others are being put back, and so leave `postpone` installed.
    # Once the block is over, it therefore passes each signal straight on.
    is_over = False

    def postpone(number: int, frame: FrameType | None) -> None:
        if is_over or number in postponed:
            handlers[number](number, frame)
        else:
            postponed[number] = frame

    def restore(number: int) -> None:
        if signal.getsignal(number) is postpone:  # A handler that ran may have installed another.
            signal.signal(number, handlers[number])
        if number in postponed:
            handlers[number](number, postponed[number])

    with contextlib.ExitStack() as at_end:
        try:
            for number in handlers:
                at_end.callback(restore, number)
                signal.signal(number, postpone)
            yield
        finally:
            is_over = True


def _python_handlers() -> dict[int, _Handler]:
    """The handlers that could run on this thread. Python runs them on the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    return {number: handler for number, handler in handlers.items() if callable(handler)}
