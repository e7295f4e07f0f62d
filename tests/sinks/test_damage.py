"""Logs that were cut short or damaged, and logs too large to hold in memory."""

import collections
import csv
import io
import json
import random
import shutil
import tracemalloc
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import IN_CI, need


@pytest.fixture(scope="module", params=[rlm.CSV, rlm.JSONL, rlm.TensorBoard])
def kind(request):
    if request.param is rlm.TensorBoard:
        need("tensorboard")
    return request.param


def sink_in(folder, kind):
    return kind(folder if kind is rlm.TensorBoard else folder / "log")


def read(folder, kind):
    """Each row's step and what it holds, by a reader that is not ours."""
    if kind is rlm.TensorBoard:
        loader = need(
            "tensorboard.backend.event_processing.event_file_loader"
        ).LegacyEventFileLoader
        events = [e for path in sorted(folder.glob("*tfevents*")) for e in loader(str(path)).Load()]
        return [(e.step, e.summary) for e in events if e.WhichOneof("what") in ("summary", None)]
    text = (folder / "log").read_bytes().decode()
    if kind is rlm.JSONL:
        return [(row["step"], row) for row in map(json.loads, text.splitlines())]
    header, *lines = csv.reader(io.StringIO(text.replace("\0", "NUL"), newline=""), strict=True)
    assert len(set(header)) == len(header)
    return [
        (int(line[0]), {name: cell for name, cell in zip(header, line, strict=True) if cell})
        for line in lines
    ]


pieces = [
    "step",
    "Step",
    "a",
    " ",
    "1",
    "1,2",
    "0.5",
    "\ufeff",
    "\ud800",
    "\\ud800",
    *"\"',;\t|\r\n=-#é\0",
]
texts = st.lists(st.sampled_from(pieces) | st.characters(), max_size=4).map("".join)
rows = st.lists(
    st.dictionaries(texts, texts | st.sampled_from([1, 0.5]), max_size=3), min_size=1, max_size=3
)


@settings(max_examples=settings().max_examples // (1 if IN_CI else 10))
@given(rows)
def test_a_sink_continues_its_own_file_cut_at_any_byte(tmp_path_factory, kind, rows):
    folder = tmp_path_factory.mktemp("cut")
    sink = sink_in(folder, kind)
    for step, row in enumerate(rows):
        sink(row, step)
    (file,) = folder.iterdir()
    data, wanted = file.read_bytes(), read(folder, kind)
    assert [step for step, _ in wanted] == list(range(len(rows)))
    kept = 0
    for cut in range(len(data), -1, -3 if kind is rlm.TensorBoard else -1)[::-1]:
        for path in folder.iterdir():
            path.unlink()
        file.write_bytes(data[:cut])
        sink = sink_in(folder, kind)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no line end")
            for step, row in enumerate(rows, len(rows)):
                sink(row, step)
        got = read(folder, kind)
        assert len(got) - len(rows) >= kept
        kept = len(got) - len(rows)
        assert got[:kept] == wanted[:kept]
        assert [step for step, _ in got[kept:]] == [step + len(rows) for step, _ in wanted]
        if kind is rlm.TensorBoard:
            assert [row for _, row in got[kept:]] == [row for _, row in wanted]
        else:
            assert [{**row, "step": 0} for _, row in got[kept:]] == [
                {**row, "step": 0} for _, row in wanted
            ]
    assert kept == len(rows)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data))
        stop = min(start + rng.choice([0, 1, 1, 9, 200]), len(data) - 1)
        junk = [b"", b'"', b"\n", b"\r", b";", b"[" * 5000, b"9" * 5000, bytes(stop - start)]
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:stop])
        data[start:stop] = rng.choice([*junk, flipped, flipped, data[:stop], rng.randbytes(3)])
    return bytes(data)


def test_damage_gets_a_refusal_or_a_warning_and_no_byte_is_destroyed(tmp_path, kind):
    folder, rng, outcomes = tmp_path / "run", random.Random(0), collections.Counter()
    sink = sink_in(folder, kind)
    for step in range(4):
        sink({"a": 0.5, "s": 'é,\n"x"'}, step)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    for _ in range(1500 if IN_CI else 100):
        shutil.rmtree(folder)
        folder.mkdir()
        file.write_bytes(data := damaged(whole, rng))
        sink, refusal = sink_in(folder, kind), None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                sink.rewind(2)
            except ValueError as error:
                refusal = str(error)
        after = b"".join(path.read_bytes() for path in folder.iterdir())
        outcomes["named" if refusal or caught else "quiet"] += 1
        if refusal:
            assert refusal.startswith("Cannot continue")
            assert after == data
        else:
            assert not collections.Counter(data) - collections.Counter(after)
            sink({"a": 1, "late": 2}, 10**6)
            with pytest.warns(UserWarning, match="ends at step 1000000"):
                sink_in(folder, kind)({}, 0)
    assert outcomes["named"] > outcomes["quiet"] > 0


def test_going_back_in_a_large_log_takes_little_memory(tmp_path, kind):
    sink = sink_in(tmp_path, kind)
    for step in range(400):
        sink({"text": "x" * 20_000}, step)
    tracemalloc.start()
    try:
        sink_in(tmp_path, kind).rewind(199)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1e6
    assert [round(path.stat().st_size, -5) for path in tmp_path.iterdir()] == [4e6, 4e6]
