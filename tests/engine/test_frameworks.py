"""`add` inside what torch and JAX put around it: compilers, graphs, streams and meshes."""

import sys
import threading
import types
import warnings
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import need, need_installed, run
from tests.support.devices import cuda, jax_cpu, lazy

COMPILED_LOSS = """
import torch, rlmetrics as rlm
from rlmetrics import reduce_towers  # Torch 2.3 cannot compile the first use of a lazy name.
metrics = rlm.Metrics({"tail": rlm.Window(4), "calls": rlm.Sum()})

@torch.compile(backend="eager")
def loss_of(x):
    loss = x.square().mean()
    metrics.add({"loss": loss, "tail": x, "calls": 1}, weight=2)
    metrics.add({"plain": 1.5})
    return loss

for index in range(3000):
    loss_of(torch.full((2,), index % 2 * 2.0, requires_grad=True)).backward()
print(metrics.reduce())

stats = rlm.Metrics({"x": rlm.Stats()})

@torch.compile(backend="eager")
def logged(x):
    stats.add({"x": x * 2})
    stats.merge(stats.drain())
    towers = reduce_towers([{"x": x}], rules={"x": rlm.Stats()})
    return [result["x"]["std"] for result in (stats.peek(), stats.reduce(), towers)]

print(logged(torch.tensor([1.0, 3.0])))
"""


@pytest.mark.slow
def test_calls_inside_a_compiled_function():
    need_installed("torch")  # In a process of its own, since the compiler changes all of torch.
    wanted = {"loss": 2.0, "tail": 1.0, "calls": 3000, "plain": 1.5}
    assert run(sys.executable, "-c", COMPILED_LOSS).splitlines() == [
        repr(wanted),
        "[2.0, 2.0, 1.0]",
    ]


def test_add_is_refused_while_a_stand_in_for_a_cuda_graph_is_captured():
    torch = need("torch")

    class OnCuda(torch.Tensor):
        is_cuda = True

    metrics = rlm.Metrics()
    loss = torch.ones(()).as_subclass(OnCuda)
    with mock.patch.object(torch.cuda, "is_current_stream_capturing") as is_capturing:
        is_capturing.return_value = False
        metrics.add({"loss": loss})
        is_capturing.return_value = True
        with pytest.raises(TypeError, match=r"'loss'.*CUDA graph"):
            metrics.add({"loss": loss * 9})
        with pytest.raises(TypeError, match=r"weight.*CUDA graph"):
            metrics.add({"loss": 9}, weight=loss)
        metrics.add({"loss": torch.tensor(3.0)})
    assert metrics.reduce() == {"loss": 2}


def test_add_is_refused_while_a_cuda_graph_is_captured():
    gpu = cuda()
    metrics = rlm.Metrics()
    count = gpu.put(0.0)
    graph = gpu.torch.cuda.CUDAGraph()
    with gpu.torch.cuda.graph(graph):
        count += 1
        with pytest.raises(TypeError, match="CUDA graph"):
            metrics.add({"count": count})
    for _ in range(3):
        graph.replay()
        metrics.add({"count": count})
    assert metrics.reduce() == {"count": 2}


def test_only_held_copies_are_waited_for_on_a_stand_in_with_streams():
    device = lazy()
    backend = types.SimpleNamespace(current_stream=None, synchronize=mock.Mock())
    rewards = device.put([1.0, 3.0])
    with mock.patch.object(device.torch, "lazy", backend, create=True):
        rlm.Episodes(2, autoreset="same_step").step(rewards, [True, True], [False, False])
        rlm.Normalizer(()).update(rewards)
        assert rlm.reduce_towers([{"r": rewards}]) == {"r": rlm.nanmean(rewards)}
        metrics = rlm.Metrics()
        for _ in range(5):
            metrics.add({"r": rewards, "first": rewards[0]})
        backend.synchronize.assert_not_called()
        assert metrics.reduce() == {"r": 2, "first": 1}
    backend.synchronize.assert_called_once_with(rewards.device)


def test_a_copy_on_another_threads_cuda_stream_is_waited_for_and_other_work_is_not():
    gpu = cuda()
    torch = gpu.torch
    metrics = rlm.Metrics()
    stream = torch.cuda.Stream()
    ones = gpu.put([1.0, 1.0])
    torch.cuda.synchronize()

    def add_late():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(4_000_000_000)
            metrics.add({"x": ones * 7})

    thread = threading.Thread(target=add_late)
    thread.start()
    thread.join(60)
    rlm.Normalizer(()).update(ones)
    assert not stream.query()
    assert metrics.reduce() == {"x": 7}


def odd_tensor(torch, kind):
    rows = [torch.ones(2), torch.ones(3)]
    if kind == "masked":
        return torch.masked.masked_tensor(rows[0], torch.tensor([True, False]))
    return torch.nested.nested_tensor(rows, layout=getattr(torch, kind))


@pytest.mark.parametrize("kind", ["strided", "jagged", "masked"])
def test_a_tensor_whose_values_cannot_be_read_is_refused_with_its_key(kind):
    metrics = rlm.Metrics()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of")
        odd = odd_tensor(need("torch"), kind)
        for _ in range(2):
            for leaf in (odd, [odd]):
                with pytest.raises(TypeError, match=r"'a/x'.*(nested tensor|MaskedTensor)"):
                    metrics.add({"a": {"x": leaf}})
            metrics.add({"a": {"x": 1.0}})
    assert metrics.reduce() == {"a": {"x": 1}}


@pytest.mark.parametrize("shape", [(), (2,)])
def test_unfinished_arrays_under_a_jax_mesh(shape):
    device = jax_cpu()
    jax = device.jax
    mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    use_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
    metrics = rlm.Metrics()
    values = [device.put(np.full(shape, index, np.float32)) for index in range(7)]
    with use_mesh(mesh), device.as_if_busy():
        for value in values:
            metrics.add({"x": value, "doubled": value * 2})
        assert metrics.reduce() == {"x": 3, "doubled": 6}
        assert jax.sharding.get_abstract_mesh().axis_names == ("data",)


def test_a_weight_may_come_in_pieces_on_a_device():
    device = lazy()
    metrics = rlm.Metrics()
    weight = [device.put(1.0), device.put(0.0)]
    with device.reads() as reads:
        metrics.add({"x": [1.0, 9.0]}, weight=weight)
        metrics.add({"y": [[1.0, 9.0]]}, weight=[[0, weight[0]]])
    assert not reads
    assert metrics.reduce() == {"x": 1.0, "y": 9.0}
    assert rlm.reduce_towers([{"x": [1.0, 9.0]}], weights=[weight]) == {"x": 1.0}


def test_held_float16_tensors_under_cpu_autocast():
    torch = need("torch")

    class Tagged(torch.Tensor):
        """A subclass is held, even on the CPU."""

    metrics = rlm.Metrics()
    half = torch.tensor([1, 3], dtype=torch.float16).as_subclass(Tagged)
    with torch.autocast("cpu"):
        for _ in range(2):
            metrics.add({"all": half, "first": half[0], "second": half[1]})
        assert metrics.reduce() == {"all": 2, "first": 1, "second": 3}


def test_one_held_jax_array_is_read_by_an_explicit_transfer():
    device = jax_cpu()
    metrics = rlm.Metrics()
    array = device.put(np.float32([1, 3]))
    with device.jax.transfer_guard("disallow"), device.as_if_busy(), device.reads() as reads:
        metrics.add({"x": array})
        assert metrics.reduce() == {"x": 2}
    assert len(reads) == 1
