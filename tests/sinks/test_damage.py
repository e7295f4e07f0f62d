"""Logs of each kind that were cut short or damaged."""

import collections
import csv
import io
import json
import random
import re
import shutil
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import need
from tests.support.logs import read_events

HEADER = re.compile(rb'(?:[^"\n]|"[^"]*")*\n')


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
        return [(event.step, event.summary) for event in read_events(folder)]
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


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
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
    first_cut = HEADER.match(data).end() if kind is rlm.CSV else 0  # A header appears whole.
    for cut in range(len(data), first_cut - 1, -3 if kind is rlm.TensorBoard else -1)[::-1]:
        for path in folder.iterdir():
            path.unlink()
        file.write_bytes(data[:cut])
        sink = sink_in(folder, kind)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not whole")
            for step, row in enumerate(rows, len(rows)):
                sink(row, step)
        got = read(folder, kind)
        old = got[: -len(rows)]
        new = got[-len(rows) :]
        # A CSV keeps a last row that has all its cells, though the last of them may be short.
        whole = len(old) - (kind is rlm.CSV and len(old) > 0 and cut < len(data))
        assert old[:whole] == wanted[:whole]
        assert len(old) >= kept - (kind is rlm.CSV)
        kept = len(old)
        assert [step for step, _ in new] == [step + len(rows) for step, _ in wanted]
        if kind is rlm.TensorBoard:
            assert [row for _, row in new] == [row for _, row in wanted]
        else:
            assert [{**row, "step": 0} for _, row in new] == [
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


@pytest.mark.parametrize("rounds", [100, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*not whole")
def test_a_damaged_log_is_continued_or_refused_and_no_byte_is_destroyed(tmp_path, kind, rounds):
    folder = tmp_path / "run"
    rng = random.Random(0)
    sink = sink_in(folder, kind)
    for step in range(4):
        sink({"a": 0.5, "s": 'é,\n"x"'}, step)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    continued = 0
    for _ in range(rounds):
        shutil.rmtree(folder)
        folder.mkdir()
        file.write_bytes(data := damaged(whole, rng))
        sink = sink_in(folder, kind)
        refusal = None
        try:
            sink.rewind(2)
        except ValueError as error:
            refusal = str(error)
        after = b"".join(path.read_bytes() for path in folder.iterdir())
        if refusal:
            assert refusal.startswith("Cannot continue")
            assert after == data
            continue
        assert not collections.Counter(data) - collections.Counter(after)
        sink({"a": 1, "late": 2}, 10**6)
        with pytest.raises(ValueError, match="up to step 1000000"):
            rlm.Logger(rlm.Metrics(), [sink_in(folder, kind)]).log(0)
        continued += 1
    assert continued
