from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, NAN, need

EventAccumulator = need("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
server = need("tensorboard.backend.event_processing.plugin_event_accumulator")


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def test_scalars_histograms_and_text(tmp_path):
    sink = rlm.TensorBoard(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    arrays = {
        "array": np.array([[1, NAN], [3, INF]]),
        "tensor": need("torch").tensor([1.0, 3.0], requires_grad=True),
        "constant": [2, 2],
        "wide": [-1e200, 1e200],
    }
    sink(
        {"a b": {"c+": 0.5}, "step": True, "s": "é", "no": None, "nan": [NAN], "e": [], **arrays}, 7
    )
    events = read(tmp_path / "new")
    assert (events.Tags()["scalars"], events.Tags()["histograms"]) == (
        ["a b/c+", "metrics/step"],
        [*arrays],
    )
    assert [(event.step, event.value) for event in events.Scalars("a b/c+")] == [(7, 0.5)]
    assert events.Tensors("s")[0].tensor_proto.string_val == ["é".encode()]
    for tag in arrays:
        histogram = events.Histograms(tag)[0].histogram_value
        assert (histogram.num, sum(histogram.bucket), histogram.sum) == (2, 2, 4 * (tag != "wide"))


@pytest.mark.parametrize("torn", [b"", b"\x40\0\0"])
def test_no_reader_sees_the_rewound_rows(tmp_path, torn):
    first = rlm.TensorBoard(tmp_path)
    for step in (10, 20, 30):
        first({"x": step, "rare": step}, step)
    running = [
        read(tmp_path),
        server.EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0}).Reload(),
    ]
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes() + torn
    file.write_bytes(whole)
    second = rlm.TensorBoard(tmp_path)
    second.rewind(10)
    second({"x": -1}, 20)
    never_purging = EventAccumulator(str(tmp_path), purge_orphaned_data=False)
    for events in (running[0].Reload(), read(tmp_path), never_purging.Reload()):
        assert [(event.step, event.value) for event in events.Scalars("x")] == [(10, 10), (20, -1)]
        assert [event.step for event in events.Scalars("rare")] == [10]
    assert [event.step for event in running[1].Reload().Tensors("x")] == [10, 20]
    (dropped,) = tmp_path.glob("*.dropped")
    assert file.read_bytes() + dropped.read_bytes() == whole


def test_a_second_writer_keeps_the_firsts_rows(tmp_path):
    rlm.TensorBoard(tmp_path)({"x": 1}, 5)
    rlm.TensorBoard(tmp_path)({"x": 1}, 6)
    with pytest.warns(UserWarning, match="ends at step 6"):
        rlm.TensorBoard(tmp_path)({"x": 1}, 1)
    assert [event.step for event in read(tmp_path).Scalars("x")] == [5, 6, 1]


@pytest.mark.parametrize("zeroed", [3, 20])
def test_an_end_that_a_power_cut_zeroed_is_set_aside(tmp_path, zeroed):
    sink = rlm.TensorBoard(tmp_path)
    sink({"x": 1}, 1)
    sink({"x": 2}, 2)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-zeroed] + bytes(zeroed))
    sink.rewind(2)
    sink({"x": 3}, 3)
    assert [event.step for event in read(tmp_path).Scalars("x")] == [1, 3]
    assert len(list(tmp_path.glob("*.dropped"))) == 1


def test_a_failed_start_leaves_no_file_and_keeps_the_rewind(tmp_path):
    sink = rlm.TensorBoard(tmp_path)
    sink({"x": 1}, 5)
    running = read(tmp_path)
    sink.rewind(0)
    with mock.patch("os.fstat", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        sink({"x": 2}, 1)
    sink({"x": 2}, 1)
    assert len(list(tmp_path.glob("*tfevents*"))) == 2
    assert [event.step for event in running.Reload().Scalars("x")] == [1]
