"""What a leaf may be."""

import collections
import gc
import weakref
from fractions import Fraction

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, need


def reduced(reducer, *leaves):
    return rlm.reduce_towers([{"x": leaf} for leaf in leaves], rules={"x": reducer})["x"]


@pytest.mark.parametrize(
    "leaf",
    [
        2,
        Fraction(4, 2),
        np.uint8(2),
        np.longdouble(2),
        np.array(2.0),
        (1, 3),
        range(1, 4),
        collections.deque([1, 3]),
        [[1, np.float32(2)], [np.array(2), 3.0]],
        np.array([1, 3.0], object),
        np.array([1, 3], ">f4"),
        np.ma.array([2, 50], mask=[False, True]),
        np.arange(1, 4)[::-2],
    ],
    ids=repr,
)
def test_array_likes(leaf):
    mean = reduced(rlm.Mean(), leaf, leaf)
    assert (type(mean), mean) == (float, 2.0)


@pytest.mark.parametrize("leaf", [np.float16(60_000), np.full(1, 60_000, np.float16)])
def test_small_floats_do_not_overflow(leaf):
    assert reduced(rlm.Mean(), leaf, leaf) == 60_000
    assert rlm.nanmean([leaf, leaf]) == 60_000


@pytest.mark.parametrize(
    "leaves",
    [
        [2**53 + 1, 2, float("nan"), True],
        [np.int8(127), np.int8(127), np.uint64(2**64 - 1)],
        [np.full(100, 2**62), np.full(100, 3, np.uint8)],
        [[2**63, -1, 5], [10**30]],
        [[np.uint64(2**63 + 1), np.array(-1)]],
    ],
)
def test_integers_stay_exact(leaves):
    exact = [int(n) for leaf in leaves for n in np.array(leaf, object).flat if n == n]
    for reducer, oracle in ((rlm.Sum(), sum), (rlm.Max(), max), (rlm.Min(), min)):
        result = reduced(reducer, *leaves)
        assert (type(result), result) == (int, oracle(exact))


def test_an_integer_beyond_float64_counts_as_infinity_in_a_mean():
    assert reduced(rlm.Mean(), 1.0, 10**400) == reduced(rlm.Mean(), [1.0, 10**400]) == INF


def test_torch_tensors():
    torch = need("torch")
    grad = torch.tensor([1.0, 3.0], requires_grad=True)
    half = torch.full((1000,), 2, dtype=torch.bfloat16)
    for leaf in (grad, grad.mean(), list(grad), half, half[0], grad.detach().to_sparse()):
        assert reduced(rlm.Mean(), leaf, leaf) == 2
    assert reduced(rlm.Sum(), half) == 2000
    assert reduced(rlm.Sum(), torch.tensor(2**60 + 1), torch.tensor(True)) == 2**60 + 2
    for bad in (torch.tensor(1j), torch.empty((), device="meta")):
        with pytest.raises(TypeError, match="'x'"):
            reduced(rlm.Mean(), 1.0, bad)


@pytest.mark.parametrize("reducer", [rlm.Mean(), rlm.Concat(), rlm.Window(9), rlm.Quantiles(0.5)])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_no_tensor_or_graph_is_kept(reducer, shape):
    torch = need("torch")
    metrics = rlm.Metrics({"loss": reducer})
    for _ in range(2):
        parameter = torch.ones(shape, dtype=torch.float64, requires_grad=True)
        loss = parameter * 2
        metrics.add({"loss": loss})
        references = weakref.ref(loss), weakref.ref(parameter)
        loss.data.zero_()
        del loss, parameter
        gc.collect()
        assert [reference() for reference in references] == [None, None]
    assert all(np.all(value == 2) for value in rlm.flatten_tree(metrics.reduce()).values())


def test_jax_arrays():
    jnp = need("jax.numpy")
    assert reduced(rlm.Sum(), jnp.ones(1000, jnp.bfloat16), jnp.float32(1)) == 1001
    assert reduced(rlm.Sum(), jnp.ones(9, jnp.float8_e5m2), [jnp.ones((), jnp.bfloat16)]) == 10
    with pytest.raises(TypeError, match="'x'"):
        reduced(rlm.Mean(), jnp.float32(1), jnp.complex64(1j).block_until_ready())


def test_torchs_named_tuples_are_branches():
    largest = need("torch").tensor([[100.0, 0.0]]).max(dim=1)
    assert rlm.reduce_towers([{"q": largest}]) == {"q": {"values": 100, "indices": 0}}


def test_a_deleted_jax_array_is_named():
    array = need("jax.numpy").ones(2)
    array.delete()
    with pytest.raises(TypeError, match="'x'"):
        reduced(rlm.Mean(), array)
