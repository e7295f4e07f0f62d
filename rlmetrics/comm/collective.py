"""The single allgather behind every collective call, and the gathering of lists of items.

No framework is imported to find its arrays: whoever has one has imported it already.
"""

from __future__ import annotations

import contextvars
import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_array
from rlmetrics._base.checks import as_list, import_optional, in_context
from rlmetrics.comm.protocol import Communicator, LocalComm, resolve

T = TypeVar("T")

# The devices of the tensors that this thread's `allgather_flat` has sent, in order. It is no
# argument, because pickle passes none from the receiver to the function that rebuilds a tensor.
_own_devices = contextvars.ContextVar[dict[Any, None]]("own_devices")


def exchange(comm: Communicator | None, call: str, prepare: Callable[[], T]) -> list[T]:
    """Return every rank's `prepare()` in rank order, by exactly one allgather.

    A rank whose `prepare` fails sends the error in place of its payload, so that all ranks raise
    it and none waits.

    Args:
        comm: The ranks to gather from. None means this process alone.
        call: The name of the public call, for errors. All ranks raise if theirs differ.
        prepare: Checks this rank's arguments, and returns its picklable payload.

    Returns:
        One payload for each rank.

    >>> exchange(None, "count", lambda: 3)
    [3]
    """
    comm = resolve(comm)
    if type(comm) is LocalComm:  # Nothing travels, so the payload need not even pickle.
        return [prepare()]
    own_error = None
    own_body: bytes | Exception
    try:
        own_body = _dumps(prepare())
    except Exception as error:
        own_error = error
        own_body = in_context(f"{call} failed on rank {comm.rank}", error)
    messages = comm.allgather((call, own_body))
    if len(messages) != comm.size:
        raise ValueError(f"comm.allgather gave {len(messages)} items for {comm.size} ranks.")
    _check_same_call(messages)
    for _, body in messages:
        if isinstance(body, Exception):
            # A new one, since a communicator of threads may hand every rank the same object.
            raise type(body)(*body.args) from own_error
    return [pickle.loads(body) for _, body in messages]


def _dumps(payload: object, pickler: type[pickle.Pickler] = pickle.Pickler) -> bytes:
    # Left to the communicator, a failure to pickle would strike one rank and strand the others.
    file = io.BytesIO()
    try:
        pickler(file, pickle.HIGHEST_PROTOCOL).dump(payload)
    except Exception as error:
        raise TypeError(f"what it has to send cannot be pickled: {error}") from error
    return file.getvalue()


def _check_same_call(messages: list[object]) -> None:
    calls = [_call_of(message) for message in messages]
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ValueError(
                f"Rank 0 is in {calls[0]} but rank {rank} is in {call}. "
                "Every rank must make the same collective calls in the same order."
            )


def _call_of(message: object) -> str:
    match message:
        case tuple([str(call), _]):
            return call
        case _:
            return "an allgather outside rlmetrics"


def flatten_lists(lists: Iterable[Iterable[T]]) -> list[T]:
    """Join one level of lists into one list.

    Args:
        lists: Lists, or other iterables such as arrays, which give their rows. A string, a dict
            or a table such as a `DataFrame` is refused, here and in place of an inner list.

    Returns:
        A new list with the items of each, in order.

    >>> flatten_lists([[1, 2], [], [[3]]])
    [1, 2, [3]]
    """
    flat: list[T] = []
    for index, items in enumerate(as_list("lists", lists)):
        flat += as_list(f"lists[{index}]", items)
    return flat


def allgather_flat(items: Iterable[T], comm: Communicator | None = None) -> list[T]:
    """Return every rank's items in one list, in rank order. Collective: one allgather.

    What is sent grows with the items' elements, never with the storage that a tensor is a view of.

    Args:
        items: This rank's picklable items. There may be none. An array or a tensor of shape
            (n, ...) gives its n rows, so one of shape (n,) gives n scalars of its framework.
            A string, a dict or a table such as a `DataFrame` is refused: put it in a list.
        comm: The ranks to gather from. None means this process alone.

    Returns:
        An equal list of copies on every rank, also in one process. A tensor keeps its class, dtype
        and `requires_grad`, but not its graph. One from a GPU arrives on the GPU that this rank's
        own items are on, or else on the CPU. A replicated `DTensor` arrives as a plain tensor.

    >>> from rlmetrics.testing import run_ranks
    >>> returns = [[1, 2], [], [3]]
    >>> run_ranks(lambda comm: allgather_flat(returns[comm.rank], comm), 3)
    [[1, 2, 3], [1, 2, 3], [1, 2, 3]]
    """
    _own_devices.set({})
    ranks = exchange(comm, "allgather_flat", lambda: _dumps(_unsplit(items), _TensorPickler))
    return [item for split, whole in map(pickle.loads, ranks) for item in split(whole)]


def _unsplit(items: Any) -> tuple[Callable[[Any], Iterable[Any]], object]:
    """What gives the items where they arrive, and from what. An array is cheaper than its rows."""
    items = _unwrapped(items)
    cls = type(items)
    if getattr(items, "ndim", 0):
        if cls is np.ndarray:
            return list, items
        # A subclass may iterate in its own way.
        if _is_dense_tensor(items) and cls in (_torch().Tensor, _torch().nn.Parameter):
            return _tensor_rows, items
        # A JAX array goes through `as_array`, which checks that this process has all of it, but
        # knows no weak or complex types, and widens bfloat16.
        if cls.__name__ == "ArrayImpl" and not items.weak_type and items.dtype.kind != "c":
            return _jax_rows, as_array("items", items).astype(items.dtype)
    return list, as_list("items", items)


def _jax_rows(array: Array) -> Any:
    """Numpy splits it, because iterating over a JAX array compiles for each new length."""
    return import_optional("jax", extra="jax").device_put(list(array))


def _tensor_rows(tensor: Any) -> list[Any]:
    """Each row is a leaf of autograd, as it would be had it travelled alone."""
    # To autograd a row is a view of the whole tensor, until it is itself detached.
    return [row.detach().requires_grad_(tensor.requires_grad) for row in tensor.detach()]


class _TensorPickler(pickle.Pickler):
    """Pickles each tensor, at any depth, as the bytes of its own elements.

    Torch itself pickles the whole storage behind a view, takes about half a millisecond for a
    tensor of any size, and rebuilds it on the sender's GPU.
    """

    def reducer_override(self, obj: Any) -> Any:
        tensor = _unwrapped(obj)
        if not _is_dense_tensor(tensor):
            return NotImplemented
        if tensor.is_quantized:  # Its bytes mean nothing without its scales.
            return tensor.cpu().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        _own_devices.get()[tensor.device] = None
        if type(tensor) is _torch().Tensor and not vars(tensor):
            return _from_elements, _elements_of(tensor)
        # Torch's own way to rebuild a class and attributes, around our way to rebuild the values.
        # It has another way for a Parameter, whose inner tensor comes here in its turn.
        rebuild, arguments, *rest = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if rebuild is _torch()._tensor._rebuild_from_type_v2:
            _, cls, _, attributes = arguments
            arguments = _from_elements, cls, _elements_of(tensor), attributes
        return rebuild, arguments, *rest


@functools.cache
def _torch() -> Any:
    return import_optional("torch", extra="torch")


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_dense_tensor(value: Any) -> bool:
    """Whether it is a tensor that keeps its own elements in one storage.

    A meta tensor has none. Torch pickles a sparse, nested or wrapper tensor as its inner tensors,
    each of which then comes to `reducer_override`.
    """
    if not _is_tensor(value) or value.is_nested or value.is_meta:
        return False
    torch = _torch()
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return value.layout is torch.strided and not is_wrapper


def _unwrapped(value: Any) -> Any:
    """The tensor in a `DTensor` or in a collective's result, whose wrappers cannot travel."""
    if not _is_tensor(value):
        return value
    if hasattr(value, "device_mesh"):
        local = value.to_local()
        if local.shape != value.shape or any(each.is_partial() for each in value.placements):
            raise TypeError(
                f"items has a DTensor with the placements {value.placements}, and this call "
                "needs all of it. Call full_tensor() on every rank first, or pass to_local()."
            )
        value = local
    return value.trigger_wait() if hasattr(value, "trigger_wait") else value


def _elements_of(tensor: Any) -> tuple[object, ...]:
    """The arguments of `_from_elements`. It sends bytes, as numpy lacks types such as bfloat16."""
    compact = _torch().empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    compact.copy_(tensor.detach().cpu())
    data = _bytes_of(compact).tobytes()
    return data, tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad


def _from_elements(data: bytes, shape: Shape, dtype: Any, device: Any, requires_grad: bool) -> Any:
    tensor = _torch().empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
    # Only this rank's own tensors tell which GPU is its own. Any other would get a context of ours.
    devices = _own_devices.get()
    if device not in devices:
        device = next((own for own in devices if own.type == device.type), "cpu")
    return tensor.to(device).requires_grad_(requires_grad)


def _bytes_of(contiguous: Any) -> Any:
    """A numpy view of the memory of a tensor on the CPU."""
    return contiguous.view(-1).view(_torch().uint8).numpy()
