import html
import re
import time

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, NAN, need
from tests.support.logs import no_room, read_events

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
    assert file.stat().st_size + dropped.stat().st_size == len(whole)
    (tmp_path / "aside").mkdir()
    dropped.rename(tmp_path / "aside/events.out.tfevents.0")
    assert [event.step for event in read_events(tmp_path / "aside")] == [20, 30]


def test_a_second_writer_keeps_the_firsts_rows(tmp_path):
    rlm.TensorBoard(tmp_path)({"x": 1}, 5)
    rlm.TensorBoard(tmp_path)({"x": 1}, 6)
    rlm.TensorBoard(tmp_path)({"x": 1}, 1)
    assert [event.step for event in read(tmp_path).Scalars("x")] == [5, 6, 1]


@pytest.mark.parametrize("zeroed", [3, 20])
def test_an_end_that_a_power_cut_zeroed_hides_no_later_row(tmp_path, zeroed):
    sink = rlm.TensorBoard(tmp_path)
    sink({"x": 1}, 1)
    sink({"x": 2}, 2)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-zeroed] + bytes(zeroed))
    sink.rewind(2)
    sink({"x": 3}, 3)
    assert [event.step for event in read(tmp_path).Scalars("x")] == [1, 3]


def test_a_failed_start_keeps_the_rewind(tmp_path):
    sink = rlm.TensorBoard(tmp_path)
    sink({"x": 1}, 5)
    running = read(tmp_path)
    sink.rewind(0)
    with no_room(), pytest.raises(OSError, match="No space"):
        sink({"x": 2}, 1)
    sink({"x": 2}, 1)
    assert len(list(tmp_path.glob("*tfevents*"))) == 2
    assert [event.step for event in running.Reload().Scalars("x")] == [1]


@pytest.mark.parametrize(
    "text",
    [
        *("__init__", "2*3*4", "# a", "1. a", "- a", "---", "<b>a</b> &lt;", "[a](b)", "`a`"),
        *("a\n```\n*b*\n````", "a | b\n--|--\n1 | 2", "  a", r"C:\_x", "runs/my_run-2, seed 1"),
    ],
)
def test_text_is_shown_as_it_was_given(tmp_path, text):
    rlm.TensorBoard(tmp_path)({"s": text}, 1)
    (stored,) = read(tmp_path).Tensors("s")[0].tensor_proto.string_val
    page = need("tensorboard.plugin_util").markdown_to_safe_html(stored)
    assert html.unescape(re.sub("<[^>]*>", "", page)).rstrip("\n") == text


def test_another_writers_files_are_never_changed(tmp_path):
    rlm.TensorBoard(tmp_path)({"x": 1}, 5)
    (file,) = tmp_path.iterdir()
    other = file.rename(tmp_path / "events.out.tfevents.1000000000.host")
    before = other.read_bytes()
    sink = rlm.TensorBoard(tmp_path)
    sink({"x": 1}, 1)
    sink.rewind(-1)
    assert other.read_bytes() == before


@pytest.mark.parametrize("offset", [0, 20])
def test_what_follows_a_flipped_bit_stays_in_its_file(tmp_path, offset):
    sink = rlm.TensorBoard(tmp_path)
    sink({"x": 1}, 1)
    (file,) = tmp_path.iterdir()
    start = file.stat().st_size
    sink({"x": 2}, 2)
    data = bytearray(file.read_bytes())
    data[start + offset] ^= 4
    file.write_bytes(data)
    sink.rewind(1)
    sink({"x": 3}, 3)
    assert file.read_bytes() == data
    assert [event.step for event in read(tmp_path).Scalars("x")] == [1, 3]


def test_every_event_has_its_time_and_a_subfolder_is_no_event_file(tmp_path):
    loader = need("tensorboard.backend.event_processing.event_file_loader").LegacyEventFileLoader
    (tmp_path / "tfevents_old").mkdir()
    began = time.time()
    with rlm.Logger(rlm.Metrics(), [rlm.TensorBoard(tmp_path)]) as logger:
        logger.log(1)
        logger.rewind(1)
        logger.log(2)
    events = [e for path in sorted(tmp_path.glob("events.*")) for e in loader(str(path)).Load()]
    assert [event.step for event in events if event.HasField("session_log")] == [0, 2]
    assert min(event.wall_time for event in events) >= began


def test_a_name_that_changes_its_kind_gets_a_tag_for_each_also_after_reopening(tmp_path):
    sink = rlm.TensorBoard(tmp_path)
    sink({"q": 1.0, "h": [1, 2]}, 1)
    sink({"q": [1, 2], "h": "text"}, 2)
    rlm.TensorBoard(tmp_path)({"q": [3, 4], "h": 5}, 3)
    rlm.TensorBoard(tmp_path)({"q": 6}, 4)
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    tags = [events.Tags()[kind] for kind in ("scalars", "histograms", "tensors")]
    assert tags == [["q", "h (scalar)"], ["h", "q (histogram)"], ["h (text)"]]
    assert [event.step for event in events.Scalars("q")] == [1, 4]
    assert [event.step for event in events.Histograms("q (histogram)")] == [2, 3]
