"""What CSV and JSONL both do."""

import builtins
import os
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import NAN, ROOT, need, needs_permissions

ROWS = [({"a": 1.5, "s": 'é,\n"x"'}, 10), ({"a": 2.5}, 20), ({"a": 3.5, "s": "z"}, 30)]


@pytest.fixture(params=[rlm.CSV, rlm.JSONL])
def kind(request):
    return request.param


def written(kind, path, rows=ROWS):
    sink = kind(path)
    for row, step in rows:
        sink(row, step)
    sink.close()
    return path.read_bytes() if rows else b""


def read_with_pandas(kind, path):
    pandas = need("pandas")
    return pandas.read_csv(path) if kind is rlm.CSV else pandas.read_json(path, lines=True)


def test_no_file_before_the_first_row_and_then_all_folders(kind, tmp_path):
    sink = kind(tmp_path / "a/b/log")
    sink.rewind(5)
    with pytest.raises(TypeError, match="'bad'"):
        sink({"bad": 1j}, 1)
    with pytest.raises(ValueError, match="metrics/step"):
        sink({"step": 1, "metrics": {"step": 2}}, 1)
    assert os.listdir(tmp_path) == []
    sink({"step": 3}, np.int64(1))
    assert "metrics/step" in (tmp_path / "a/b/log").read_text()


def test_pandas_reads_a_resumed_log(kind, tmp_path):
    path = tmp_path / "log"
    written(kind, path)
    sink = kind(path)
    sink.rewind(10)
    sink({"late": {"x": NAN}, "a": np.float32(0.5)}, 15)
    frame = read_with_pandas(kind, path)
    assert list(frame) == ["step", "a", "s", "late/x"]
    assert (list(frame.step), list(frame.a), frame.s[0]) == ([10, 15], [1.5, 0.5], 'é,\n"x"')


def test_rewind_destroys_nothing(kind, tmp_path):
    whole, path = written(kind, tmp_path / "log"), tmp_path / "log"
    kind(path).rewind(30)
    assert os.listdir(tmp_path) == ["log"]
    kind(path).rewind(19)
    assert path.read_bytes() == written(kind, tmp_path / "one", ROWS[:1])
    assert path.read_bytes() + (tmp_path / "log.dropped").read_bytes() == whole


def test_a_kill_after_any_byte(kind, tmp_path):
    whole = written(kind, tmp_path / "whole")
    ends = [len(written(kind, tmp_path / f"first{n}", ROWS[:n])) for n in range(4)]
    header = len(b"step,a,s\n") if kind is rlm.CSV else 0
    whole_objects = {end - 1 for end in ends if kind is rlm.JSONL}
    for cut in sorted(set(range(len(whole))) - {header, *ends, *whole_objects}):
        path = tmp_path / f"cut{cut}"
        path.write_bytes(whole[:cut])
        done = sum(end <= cut for end in ends[1:])
        with pytest.warns(UserWarning, match="no line end"):
            assert written(kind, path, ROWS[done:]) == whole
        start = max(end for end in (header, *ends) if end < cut)
        assert path.with_suffix(".dropped").read_bytes() == whole[start:cut] + b"\n"


def test_an_earlier_first_row_is_appended_with_a_warning(kind, tmp_path):
    before = written(kind, tmp_path / "log")
    with pytest.warns(UserWarning, match="ends at step 30") as caught:
        after = written(kind, tmp_path / "log")
    assert len(caught) == 1
    assert after.startswith(before)
    assert after.count(b"2.5") == 2


def test_appending_neither_reads_nor_rewrites(kind, tmp_path):
    sink = kind(tmp_path / "log")
    sink(*ROWS[0])
    with mock.patch("builtins.open", wraps=builtins.open) as opened:
        sink(*ROWS[1])
        sink(*ROWS[2])
    assert [call.args for call in opened.call_args_list] == [(tmp_path / "log", "ab")] * 2


def test_a_file_that_is_removed_during_the_run_starts_again(kind, tmp_path):
    sink = kind(tmp_path / "log")
    sink(*ROWS[0])
    (tmp_path / "log").unlink()
    sink(*ROWS[1])
    assert (tmp_path / "log").read_bytes() == written(kind, tmp_path / "fresh", ROWS[1:2])


@needs_permissions
def test_a_rewrite_keeps_links_and_permissions(kind, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    written(kind, real)
    real.chmod(0o640)
    link.symlink_to(real)
    kind(link).rewind(10)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert b"2.5" not in real.read_bytes()


@pytest.mark.parametrize(
    "save_again",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    ],
    ids=["bom", "crlf", "blank lines"],
)
def test_a_log_that_was_saved_again_is_continued(kind, tmp_path, save_again):
    path = tmp_path / "log"
    path.write_bytes(save_again(written(kind, path, ROWS[1:])))
    sink = kind(path)
    sink.rewind(20)
    sink({"a": 4.5}, 40)
    sink({"new": 1, "a": 5.5}, 50)
    path.write_bytes(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))  # read_json refuses a BOM.
    frame = read_with_pandas(kind, path)
    assert (list(frame.step), list(frame.a), frame.new[2]) == ([20, 40, 50], [2.5, 4.5, 5.5], 1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: text.encode("utf-16-be"), "UTF-16"),
        (lambda text: text.encode("cp1252"), "not UTF-8"),
        (lambda text: f"My run\n{text.replace('step', 'x')}".encode(), "line 1"),
        (lambda text: f"{text}Total\n{text[:3]}".encode(), "line [46]"),
        (lambda text: b"someone else's file", "line 1"),
    ],
)
def test_a_log_that_cannot_be_continued_is_untouched(kind, tmp_path, spoil, cause):
    path = tmp_path / "log"
    before = spoil(written(kind, path).decode().replace("\\u00e9", "é"))
    path.write_bytes(before)
    for call in (lambda sink: sink({"new": 1}, 40), lambda sink: sink.rewind(10)):
        with pytest.raises(ValueError, match=cause):
            call(kind(path))
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["log"])


def test_format_1_logs_are_continued_as_they_were_written(kind, tmp_path):
    stored = (ROOT / f"tests/fixtures/log_format_1.{kind.__name__.lower()}").read_bytes()
    row = {
        "p": {"loss": 0.25},
        "=key": "=1+1",
        "text": 'a,\n"b"',
        "ok": True,
        "nan": NAN,
        "no": None,
    }
    (tmp_path / "log").write_bytes(stored)
    continued = written(kind, tmp_path / "log", [(row, 20)])
    assert continued == written(kind, tmp_path / "fresh", [(row, 10), (row, 20)])
    assert continued.startswith(stored)


def test_a_rewind_that_fails_can_be_tried_again(kind, tmp_path):
    whole, sink = written(kind, tmp_path / "log"), kind(tmp_path / "log")
    with (
        mock.patch("os.replace", side_effect=OSError("full")),
        pytest.raises(OSError, match="full"),
    ):
        sink.rewind(10)
    assert (tmp_path / "log").read_bytes() == whole
    sink.rewind(10)
    assert (tmp_path / "log").read_bytes() + (tmp_path / "log.dropped").read_bytes() == whole


@needs_permissions
@pytest.mark.parametrize("mode", [0o600, 0o660])
def test_side_files_are_as_private_as_the_log(kind, tmp_path, mode):
    written(kind, tmp_path / "log")
    (tmp_path / "log").chmod(mode)
    kind(tmp_path / "log").rewind(10)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode, mode]


@needs_permissions
def test_a_refused_chmod_blocks_no_row_and_shows_no_secret(kind, tmp_path):
    written(kind, tmp_path / "log")
    (tmp_path / "log").chmod(0o600)
    sink = kind(tmp_path / "log")
    with mock.patch("os.chmod", side_effect=PermissionError):
        sink.rewind(10)
        sink({"late": 7.5}, 20)
    assert b"7.5" in (tmp_path / "log").read_bytes()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600, 0o600]
