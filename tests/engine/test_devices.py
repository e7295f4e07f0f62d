"""`add` does not wait for a device, and gives what reading at once would."""

import collections
import contextlib
import copy
import gc
import itertools
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics._engine import collector
from rlmetrics.testing import run_ranks
from tests.stored_subclasses import Count
from tests.support import NAN, Clock, assert_same, need, pickled, shared_error
from tests.support.devices import cuda, jax_cpu, lazy
from tests.support.interrupts import interrupt_at
from tests.support.scenario import RULES


@pytest.fixture(scope="module", params=[lazy, cuda, jax_cpu], ids=["lazy", "cuda", "jax"])
def device(request):
    return request.param()


@pytest.mark.parametrize("calls", [30, 300])
def test_add_reads_nothing_and_a_reduce_makes_a_few_transfers(device, calls):
    metrics = rlm.Metrics({"n": rlm.Sum(), "rows": rlm.Concat()})
    with device.as_if_busy():
        scalars, mask, one = (
            [device.put(np.float32(n)) for n in range(20)],
            *map(device.put, ([True, False], 1)),
        )
        rows = device.put(np.float32([1, 9]))
        with device.reads() as reads:
            for _ in range(calls):
                metrics.add({"all": dict(enumerate(scalars)), "n": one, "list": scalars[:2]})
                metrics.add({"masked": rows, "rows": rows}, weight=mask)
        assert not reads
    with device.reads() as reads:
        result = metrics.reduce()
    assert 0 < len(reads) <= 12
    wanted = {"all": {n: float(n) for n in range(20)}, "n": calls, "list": 0.5, "masked": 1.0}
    assert_same(result, {**wanted, "rows": np.tile([1.0, 9.0], calls)})


def test_add_returns_while_a_jitted_step_with_20_outputs_still_runs():
    device, metrics = jax_cpu(), rlm.Metrics()
    step = device.jax.jit(lambda zero: {f"k{index}": zero + index for index in range(20)})
    for _ in range(2):  # Once it knows these keys, it must not wait either.
        metrics.add(device.jax.block_until_ready(step(device.zero)))
    with device.busy():
        for _ in range(5):
            metrics.add(step(device.zero))
    assert metrics.reduce() == {f"k{index}": index for index in range(20)}


def test_add_does_not_synchronise_with_cuda():
    gpu = cuda()
    loss, mask = gpu.put([1.0, 9.0]).requires_grad_(), gpu.put([True, False])
    metrics = rlm.Metrics()
    gpu.torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            metrics.add({"loss": loss.mean(), "half": loss.bfloat16()}, weight=mask.sum())
            metrics.add({"masked": loss}, weight=mask)
    finally:
        gpu.torch.cuda.set_sync_debug_mode("default")
    assert metrics.reduce() == {"loss": 5, "half": 5, "masked": 1}


VALUES = st.sampled_from([np.float32, np.int32, np.bool_]).flatmap(
    lambda dtype: st.lists(
        st.integers(-9, 9) | st.just(NAN if dtype is np.float32 else 0), min_size=2, max_size=2
    ).map(lambda pair: np.array(pair).astype(dtype))
)
WEIGHTS = [None, None, 0, 2, np.float32(0), np.float32(3), np.float32([2, 0]), np.ones(2, bool)]
CALLS = st.lists(
    st.tuples(
        VALUES,
        st.booleans(),  # Only the first of the values.
        st.sampled_from(WEIGHTS),
        st.none() | st.integers(0, 2),
        st.tuples(st.booleans(), st.booleans(), st.booleans()),  # What is on the device.
    ),
    min_size=1,
    max_size=7,
)


@settings(max_examples=settings().max_examples // 2)
@given(calls=CALLS, most=st.sampled_from([2, 1024]))
def test_any_mix_of_waiting_and_host_values_equals_reading_at_once(device, calls, most):
    clock, rules = Clock(), {**RULES, "views": {"a": rlm.Concat(), "b": rlm.Window(3)}}
    waiting, at_once = (rlm.Metrics(rules, clock=clock) for _ in range(2))
    stalls = device.busy() if len(calls) < min(most, 3) else device.as_if_busy()
    with mock.patch.object(collector, "_MOST_UNREAD_CALLS", most), stalls:
        for index, (values, single, weight, step, away) in enumerate(calls):
            values = values[0] if single and not np.ndim(weight) else values
            host = np.array(values)
            sent = [device.put(values) if is_away else host for is_away in away[:2]]
            heavy = device.put(weight) if away[2] and hasattr(weight, "dtype") else weight
            extra = {"text": str(index), "none": None}
            tree = {key: sent[at % 2] for at, key in enumerate(rules)}
            waiting.add({**tree, **extra}, weight=heavy, step=step)
            at_once.add({**dict.fromkeys(rules, values), **extra}, weight=weight, step=step)
            host[...] = 0
            for array in (*sent, heavy):
                if array is not host and array is not weight:
                    device.spoil(array)
    clock.now = 2
    got, wanted = waiting.reduce(), at_once.reduce()
    assert_same(got, wanted)
    assert (list(got), waiting.skipped_nans) == (list(wanted), at_once.skipped_nans)


def test_types_and_shapes_are_checked_at_once(device):
    metrics = rlm.Metrics({"rows": rlm.Concat()})
    with device.busy():
        pair, row = device.put(np.float32([1, 3])), device.put(np.float32([[1, 3]]))
        metrics.add({"rows": row})
        for tree, weight, error, words in [
            ({"x": device.put(np.complex64(1))}, None, TypeError, "'x'.*real"),
            ({"x": pair, "y": 1j}, None, TypeError, "'y'"),
            ({"x": pair}, row, ValueError, r"'x'.*\(2,\).*weight"),
            ({"x": 1.0}, pair, ValueError, r"'x'.*\(\).*weight"),
            ({"x": pair}, -1, ValueError, "weight"),
            ({"x": [pair, row]}, None, ValueError, "'x'.*ragged"),
        ]:
            with pytest.raises(error, match=words):
                metrics.add(tree, weight=weight)
    with pytest.raises(ValueError, match=r"'rows'.*shape"):
        metrics.add({"x": pair, "rows": pair})
    assert_same(metrics.reduce(), {"rows": np.array([[1.0, 3.0]])})


def with_a_bad_weight(device, comm=None, bad=-1):
    metrics = rlm.Metrics(comm=comm)
    with device.busy():
        metrics.add({"x": 1.0})
        metrics.add({"x": 50.0, "a": {"b": 1.0}}, weight=device.put(np.float32(bad)))
        metrics.add({"x": device.put(np.float32(3))})
    return metrics


@pytest.mark.parametrize("bad", [-1, NAN, np.inf])
@pytest.mark.parametrize("call", [rlm.Metrics.reduce, rlm.Metrics.drain])
def test_a_bad_weight_drops_its_call_alone_and_raises_once(device, bad, call):
    metrics = with_a_bad_weight(device, bad=bad)
    restored = rlm.Metrics()
    restored.load_state_dict(metrics.state_dict())
    assert metrics.peek() == restored.reduce() == {"x": 2}
    for each in (copy.deepcopy(metrics), pickled(metrics), metrics):
        with pytest.raises(ValueError, match=r"'x', 'a/b'.*dropped.*weight"):
            call(each)
        assert each.reduce() == {"x": 2}


def test_a_bad_weight_raises_on_every_rank(device):
    comms = rlm.ThreadComm.group(3)
    ranks = [with_a_bad_weight(device, comm, bad) for comm, bad in zip(comms, (1, -1, -2))]
    error = str(shared_error(lambda comm: ranks[comm.rank].reduce(), 3))
    assert [rank for rank in range(3) if f"rank {rank}" in error] == [1, 2]
    assert run_ranks(lambda comm: ranks[comm.rank].reduce()["x"], 3) == [62 / 7] * 3


def test_a_call_with_a_users_reducer_is_read_at_once():
    metrics, device = rlm.Metrics({"own": Count(0)}), lazy()
    with pytest.raises(ValueError, match="weight"):
        metrics.add({"own": 1}, weight=device.put(-1))
    with device.reads() as reads:
        metrics.add({"own": device.put([1, 2]), "x": device.put([1])})
    assert (len(reads), metrics.reduce()) == (1, {"own": 2, "x": 1})
    with pytest.raises(ValueError, match=r"tower.*'x'.*weight"):
        rlm.reduce_towers([{"x": 1}], weights=[device.put(-1)])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "adds"), [(1, 1500), (1, 15_000), (1 << 20, 20), (1 << 20, 200)])
def test_what_waits_is_bounded_in_calls_and_in_bytes(size, adds):
    torch, metrics, held = need("torch"), rlm.Metrics(), weakref.WeakSet()
    framework, calls, sizes = need("rlmetrics._base.torch_tensors"), [], []

    def tracked(array, clone=framework.copy):
        held.add(twin := clone(array))
        return twin

    # A tensor that is called away stands for a device that takes no time to compute.
    array = torch.ones(size, requires_grad=True) * 2
    with mock.patch.multiple(framework, is_remote=lambda _: True, copy=tracked):
        for count in range(adds):
            metrics.add({"x": array})
            calls.append(len(held))
            if count % 50 == 0 or size > 1:
                sizes.append(sum(tensor.nbytes for tensor in held))
                assert not any(tensor.requires_grad for tensor in held)
    assert max(calls) == 1024 if size == 1 else 60 << 20 < max(sizes) <= 68 << 20
    assert (metrics.reduce(), len(held)) == ({"x": 2}, 0)


def test_a_huge_host_array_behind_a_waiting_call_is_not_copied_and_waits_for_nothing():
    device = lazy()
    huge = np.ones(10_000_000, np.float32)
    metrics = rlm.Metrics({"x": {"mean": rlm.Mean(), "last": rlm.Last()}})
    metrics.add({"x": device.put(np.float32(1))})
    with device.reads() as reads:
        tracemalloc.start()
        try:
            for _ in range(3):
                metrics.add({"x": huge})
                huge += 1
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert reads == []
    assert peak < huge.nbytes / 10
    assert metrics.reduce() == {"x": {"mean": pytest.approx(2), "last": 3}}


def test_a_huge_host_array_keeps_its_place_and_its_row_shape_among_waiting_calls():
    device = lazy()
    metrics = rlm.Metrics({"*": rlm.Concat()})
    huge = np.ones((200_000, 2))
    metrics.add({"x": device.put([[0.0, 0.0]])})
    with pytest.raises(ValueError, match=r"'x'.*shape"):
        metrics.add({"x": huge.ravel()})
    metrics.add({"x": huge, "y": huge})
    with pytest.raises(ValueError, match=r"'y'.*shape"):
        metrics.add({"y": [[1.0]]})
    metrics.add({"x": device.put([[2.0, 2.0]])})
    assert_same(metrics.reduce(), {"x": np.vstack([[0, 0], huge, [2, 2]]), "y": huge})


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_waiting_call_keeps_no_graph(shape):
    metrics, parameter = rlm.Metrics(), lazy().put(np.ones(shape)).requires_grad_()
    loss = parameter * 2
    metrics.add({"loss": loss})
    references = weakref.ref(loss), weakref.ref(parameter)
    del loss, parameter
    gc.collect()
    assert ([reference() for reference in references], metrics.reduce()) == (
        [None] * 2,
        {"loss": 2},
    )


@pytest.mark.slow
def test_changing_shapes_do_not_compile_without_end():
    device, metrics, compiled = jax_cpu(), rlm.Metrics(), []
    framework = need("rlmetrics._base.jax_arrays")

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def compilations(sizes):
        arrays = [device.jax.device_put(np.ones(size, np.float32)) for size in sizes]
        before = len(compiled)
        for array in arrays:
            for _ in range(6):
                metrics.add({"array": array, "scalars": dict.fromkeys(range(len(array)), one)})
            assert metrics.reduce()["array"] == 1
        return len(compiled) - before

    one = device.put(np.float32(1))
    device.jax.monitoring.register_event_duration_secs_listener(listen)
    with mock.patch.multiple(
        framework, is_remote=lambda _: True, _MOST_PROGRAMS=4, _compiled=set()
    ):
        assert 0 < compilations(range(33, 40)) <= 6
        assert compilations(range(40, 65)) == 0


def test_a_computation_that_fails_on_its_device_costs_only_its_own_call():
    metrics, device = rlm.Metrics(), lazy()
    framework = need("rlmetrics._base.torch_tensors")

    def read(arrays, real=framework.read):
        if any(array.shape == (3,) for array in arrays):
            raise RuntimeError("out of memory")
        return real(arrays)

    metrics.add({"bad": device.put([1, 2, 3])})
    metrics.add({"good": device.put(1)})
    with mock.patch.object(framework, "read", read), pytest.raises(ValueError, match="of memory"):
        metrics.reduce()
    assert metrics.reduce() == {"good": 1}


@pytest.mark.parametrize("shape", [(), (2,)])
def test_the_callers_jax_settings_change_nothing(shape):
    device, metrics = jax_cpu(), rlm.Metrics({"wide": rlm.Sum()})
    jax, nan = device.jax, device.put(np.full(shape, NAN, np.float32))
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        wide = jax.device_put(np.full(shape, 2**40 + 1))
    with device.as_if_busy():
        for _ in range(6):
            with jax.debug_nans(True):
                metrics.add({"wide": wide, "nan": nan})
        jax.jit(lambda: metrics.add({"wide": wide}))()
    assert metrics.reduce()["wide"] == 7 * wide.size * (2**40 + 1)
    assert metrics.skipped_nans == {"nan": 6 * nan.size}


def test_any_sequence_of_many_device_scalars_waits_in_order(device):
    metrics = rlm.Metrics({"x": rlm.Concat()})
    with device.as_if_busy():
        scalars = collections.deque(device.put(np.int32(index)) for index in range(150))
        with device.reads() as reads:
            metrics.add({"x": scalars})
    assert (reads, metrics.reduce()["x"].tolist()) == ([], list(range(150)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_error_from_a_signal_handler_costs_no_waiting_call(error):
    torch, seen = need("torch"), set()
    tree, weight = {"a": torch.ones(()), "b": torch.ones(2)}, torch.ones(())

    def work(metrics):
        metrics.add(tree, weight=weight)
        metrics.peek()

    with mock.patch.multiple(need("rlmetrics._base.torch_tensors"), is_remote=lambda _: True):
        for point in itertools.count():
            metrics, interrupted = rlm.Metrics({"*": rlm.Sum()}), True
            metrics.add(tree, weight=weight)
            with contextlib.suppress(RuntimeError):  # An error in a reducer gets its key's name.
                interrupted = interrupt_at(point, work, metrics, error=error)
            seen.add(tuple(metrics.reduce().values()))
            if not interrupted:
                break
    assert seen == {(1, 2), (2, 4)}
