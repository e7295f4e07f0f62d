"""What `allgather_flat` sends for arrays and tensors, and what comes back.

The oracle for what comes back is a plain pickle of each item.
"""

import collections
import dataclasses
import pickle
import sys
import types
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import need, need_installed, pickled, run, shared_error
from tests.support.devices import cuda, lazy

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Sample:
    reward: object


class Wire:
    """A lone rank that pickles what it sends, as if there were others, and notes the size."""

    rank = 0
    size = 1

    def allgather(self, obj):
        data = pickle.dumps(obj)
        self.bytes = len(data)
        return [pickle.loads(data)]


def bytes_sent(items):
    wire = Wire()
    rlm.allgather_flat(items, wire)
    return wire.bytes


def gathered(items):
    return rlm.allgather_flat(items, Wire())


def plainly_pickled(items):
    return [pickled(item) for item in items]


@pytest.fixture(scope="module")
def torch():
    return need("torch")


@pytest.fixture(scope="module")
def subclass(torch):
    """A subclass that pickle can find, as it looks for it among this module's names."""
    globals()["Tagged"] = type("Tagged", (torch.Tensor,), {"__module__": __name__})
    return globals()["Tagged"]


def facts(tensor):
    kind = type(tensor), tensor.dtype, tensor.shape, tensor.device, tensor.layout
    return kind, tensor.requires_grad, tensor.is_leaf, vars(tensor), tensor.tolist()


def assert_as_plainly_pickled(items):
    assert list(map(facts, gathered(items))) == list(map(facts, plainly_pickled(items)))


@pytest.mark.parametrize(
    "framework", ["numpy", "torch", pytest.param("jax.numpy", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("length", [4096, 40_960])
def test_an_array_or_a_slice_of_a_large_one_sends_little_more_than_its_bytes(framework, length):
    module = need(framework)
    large = module.asarray(np.arange(1_000_000, dtype=np.float32))
    assert 4 * length < bytes_sent(large[5 : 5 + 2 * length : 2]) < 4 * length + 1000


def test_a_parameter_and_a_result_with_a_graph_send_as_little(torch):
    parameter = torch.nn.Parameter(torch.ones(4096))
    assert bytes_sent(parameter) < 17_000
    assert bytes_sent(parameter * 2) < 17_000


def with_attribute(view):
    view.note = "kept"
    return view


HOLDERS = {
    "alone": lambda view: view,
    "dict": lambda view: {"a": {"b": view}},
    "tuple": lambda view: (1, [view]),
    "named tuple": lambda view: Pair(view, view[None]),
    "dataclass": Sample,
    "any object": lambda view: types.SimpleNamespace(views=collections.deque([view])),
    "attribute": with_attribute,
    "parameter": lambda view: need("torch").nn.Parameter(view),
    "subclass": lambda view: view.as_subclass(globals()["Tagged"]),
    "expanded": lambda view: view.expand(3),
}


@pytest.mark.usefixtures("subclass")
@pytest.mark.parametrize("holder", HOLDERS)
def test_views_inside_items_leave_their_storage_behind(torch, holder):
    def size(count, storage):
        return bytes_sent(map(HOLDERS[holder], torch.ones(storage)[:count]))

    assert size(20, storage=100_000) == size(20, storage=20)
    assert size(200, storage=100_000) <= 11 * size(20, storage=100_000)
    assert size(200, storage=100_000) < 200 * 200


def test_a_tensor_of_a_subclass_leaves_its_storage_behind(torch, subclass):
    large = torch.arange(100_000.0).as_subclass(subclass)
    assert bytes_sent(large[:20]) < 20 * 200
    assert_as_plainly_pickled(large[:3])


@given(data=st.data())
def test_tensors_come_back_as_from_a_plain_pickle(torch, data):
    name = data.draw(st.sampled_from(["bool", "int64", "bfloat16", "float64", "complex64"]))
    shape = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))
    values = np.random.default_rng(shape).integers(-2, 3, [2 * size for size in shape])
    tensor = torch.tensor(values).to(getattr(torch, name))
    tensor.requires_grad_(tensor.is_floating_point() and data.draw(st.booleans()))
    views = [tensor, tensor[1::2], tensor.transpose(0, -1), tensor[..., 1:2], tensor.conj()]
    view = data.draw(st.sampled_from(views))
    assert_as_plainly_pickled(view)  # It travels whole.
    assert_as_plainly_pickled(list(view))
    assert_as_plainly_pickled([view])


def test_classes_and_attributes_come_back(torch, subclass):
    def row():
        return torch.arange(6.0).reshape(2, 3)[1]

    parameter = torch.nn.Parameter(row())
    assert_as_plainly_pickled(parameter)
    assert_as_plainly_pickled(
        [
            parameter,
            with_attribute(torch.nn.Parameter(row(), requires_grad=False)),
            with_attribute(row()),
            with_attribute(row().as_subclass(subclass)),
            row().requires_grad_().as_subclass(subclass),
        ]
    )
    first, second = gathered([parameter, parameter])
    assert first is second


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_inside_a_block_without_autograd(torch, mode):
    parameter = torch.nn.Parameter(torch.ones(2))
    with getattr(torch, mode)():
        for items in (parameter, [parameter], parameter * 2, list(parameter * 2)):
            assert_as_plainly_pickled(items)


@pytest.mark.slow
def test_unusual_tensors_come_back(torch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch calls some of them prototypes, or deprecated.
        quantized = torch.quantize_per_tensor(torch.ones(100_000), 0.5, 0, torch.quint8)
        masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
        items = [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), quantized[:2], masked]
        assert bytes_sent(items) < 5000
        assert repr(gathered(items)) == repr(plainly_pickled(items))
        assert repr(gathered(quantized[:2])) == repr(plainly_pickled(quantized[:2]))


def check_arrival(torch, own_devices, holders):
    """The ranks hold a tensor on one device each, and a last rank holds nothing."""

    def rank(comm):
        rows = [torch.ones(1, 2).to(device) for device in own_devices] + [torch.ones(0, 2)]
        whole = rlm.allgather_flat(rows[comm.rank], comm)
        held = [rlm.allgather_flat(map(holder, rows[comm.rank]), comm) for holder in holders]
        tensors = rlm.flatten_lists([whole, *held])
        assert all(tensor.cpu().tolist() == [1, 1] for tensor in tensors)
        return {str(tensor.device) for tensor in tensors}

    assert run_ranks(rank, len(own_devices) + 1) == [{name} for name in [*own_devices, "cpu"]]


def test_tensors_arrive_on_this_ranks_own_device_and_never_on_a_peers(torch):
    lazy()  # Its devices have numbers, as GPUs do.
    if torch.__version__.startswith("2.3."):
        pytest.skip("this torch puts the rows of a lazy tensor on the CPU, and cannot read them")
    check_arrival(torch, ["lazy:0", "lazy:1"], [HOLDERS["alone"], HOLDERS["parameter"]])


@pytest.mark.usefixtures("subclass")
def test_tensors_arrive_on_this_ranks_own_gpu(torch):
    cuda()
    gpus = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2))]
    check_arrival(torch, gpus, [HOLDERS[name] for name in ("alone", "parameter", "subclass")])


def test_a_ranks_tensors_on_several_devices_stay_where_they_are(torch):
    lazy()
    devices = ["lazy:1", "cpu", "lazy:0"]
    tensors = rlm.allgather_flat(torch.ones(1).to(device) for device in devices)
    assert [str(tensor.device) for tensor in tensors] == devices


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.float32),
        np.arange(12).reshape(3, 4).T[1:],
        np.zeros((0, 2)),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, None]),
        np.ma.array([[1, 2]], mask=[[0, 1]]),
    ],
    ids=["floats", "rows", "empty", "strings", "objects", "masked"],
)
def test_numpy_arrays_come_back_as_from_a_plain_pickle(array):
    got = [(type(item), repr(item)) for item in gathered(array)]
    assert got == [(type(item), repr(item)) for item in plainly_pickled(array)]


def test_jax_random_keys_stay_keys():
    jax = need("jax")
    keys = jax.random.split(jax.random.key(0))
    try:
        wanted = plainly_pickled(keys)
    except TypeError:  # JAX 0.8 cannot pickle them.
        with pytest.raises(TypeError, match="cannot be pickled"):
            gathered(keys)
    else:
        assert [(type(key), repr(key)) for key in gathered(keys)] == [
            (type(key), repr(key)) for key in wanted
        ]


def test_jax_arrays_come_back_as_from_a_plain_pickle():
    jax = need("jax")
    jnp = jax.numpy
    for array in [
        jnp.arange(3),
        jnp.arange(6, dtype=jnp.bfloat16).reshape(3, 2),
        jnp.array([True, False]),
        jnp.zeros((0, 2)),
        jnp.full(2, 1.0),  # Weakly typed.
    ]:
        got = [(type(item), repr(item)) for item in gathered(array)]
        assert got == [(type(item), repr(item)) for item in plainly_pickled(array)]


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax.numpy"])
def test_ranks_with_uneven_arrays(framework):
    module = need(framework)
    parts = [module.asarray([1.0, 2.0]), module.asarray([]), [module.asarray(3.0)]]
    for items in run_ranks(lambda comm: rlm.allgather_flat(parts[comm.rank], comm), 3):
        assert [(item.shape, float(item)) for item in items] == [((), 1), ((), 2), ((), 3)]


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax.numpy"])
def test_a_scalar_has_no_items_and_fails_every_rank(framework):
    parts = [[], need(framework).asarray(1.0)]
    error = shared_error(lambda comm: rlm.allgather_flat(parts[comm.rank], comm), 2)
    assert "rank 1: items must be a list" in str(error)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize(
    "items_of", [lambda rows: rows, list, lambda rows: [[row] for row in rows]]
)
def test_one_process_gets_copies_as_ranks_do(framework, items_of):
    buffer = need(framework).ones((2, 3))
    items = rlm.allgather_flat(items_of(buffer))
    wanted = repr(gathered(items_of(buffer)))
    buffer[:] = 9
    assert repr(items) == wanted


def test_one_process_leaves_the_graph_behind(torch):
    result = torch.ones(2, 3, requires_grad=True) * 2
    for items in (result, [result]):
        assert list(map(facts, rlm.allgather_flat(items))) == list(map(facts, gathered(items)))
        assert rlm.allgather_flat(items)[0].grad_fn is None


def test_one_process_refuses_what_could_not_travel():
    with pytest.raises(TypeError, match="pickled"):
        rlm.allgather_flat([lambda: 0])


def test_gathering_imports_no_framework():
    need_installed("torch")
    code = """
import sys, numpy, rlmetrics
[comm] = rlmetrics.ThreadComm.group(1)
print(len(rlmetrics.allgather_flat(numpy.ones(2), comm) + rlmetrics.allgather_flat([{}], comm)))
print({"torch", "jax"} & set(sys.modules))
"""
    assert run(sys.executable, "-c", code).split() == ["3", "set()"]
