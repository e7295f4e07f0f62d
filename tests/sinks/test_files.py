"""What CSV and JSONL both do with their files."""

import builtins
import os
import sys
import warnings
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import NAN, ROOT, need, needs_permissions, run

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
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.encode("utf-16-be"), "line 1|not UTF-8"),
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


@pytest.mark.parametrize("name", ["log", "log.dropped"])
def test_a_rewind_that_fails_can_be_tried_again(kind, tmp_path, name):
    def replace(source, target, replace=os.replace):
        if target.name == name:
            raise OSError("full")
        replace(source, target)

    whole = written(kind, tmp_path / "log")
    sink = kind(tmp_path / "log")
    with mock.patch("os.replace", replace), pytest.raises(OSError, match="full"):
        sink.rewind(10)
    assert ((tmp_path / "log").read_bytes(), os.listdir(tmp_path)) == (whole, ["log"])
    sink.rewind(10)
    assert list(read_with_pandas(kind, tmp_path / "log.dropped").step) == [20, 30]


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


def test_each_rewind_makes_a_file_that_reads_as_the_log_does(kind, tmp_path):
    path = tmp_path / "log"
    written(kind, path)
    sink = kind(path)
    sink.rewind(30)
    assert os.listdir(tmp_path) == ["log"]
    sink.rewind(19)
    sink({"late": 7}, 40)
    sink({"a": 4.5}, 15)
    with open(path, "ab") as file:
        file.write(b'50,"{')
    with pytest.warns(UserWarning, match="not whole"):
        sink.rewind(15)
    first = read_with_pandas(kind, tmp_path / "log.dropped")
    second = read_with_pandas(kind, tmp_path / "log.dropped.1")
    assert (list(first.step), list(first.a), first.s[1]) == ([20, 30], [2.5, 3.5], "z")
    assert (list(second.step), list(second.late)) == ([40], [7])
    assert (tmp_path / "log.dropped.2").read_bytes().endswith(b'50,"{')
    assert list(read_with_pandas(kind, path).step) == [10, 15]


def test_a_resume_after_a_kill_at_any_byte_of_a_row(kind, tmp_path):
    whole = written(kind, tmp_path / "whole")
    ends = [len(written(kind, tmp_path / f"first{n}", ROWS[:n])) for n in range(4)]
    for cut in range(whole.index(b"10"), len(whole)):
        path = tmp_path / f"cut{cut}"
        path.write_bytes(whole[:cut])
        done = sum(end <= cut for end in ends[1:])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not whole")
            kind(path).rewind(10 * done)
        assert written(kind, path, ROWS[done:]) == whole


def test_a_sink_alone_takes_earlier_steps(kind, tmp_path):
    written(kind, tmp_path / "log")
    written(kind, tmp_path / "log")
    assert list(read_with_pandas(kind, tmp_path / "log").step) == [10, 20, 30] * 2


@needs_permissions
def test_a_rewrite_keeps_the_owner_and_the_group_where_it_may(kind, tmp_path):
    path = tmp_path / "log"
    written(kind, path)
    is_root = os.geteuid() == 0
    owner = (1234, 5678) if is_root else (os.geteuid(), max(os.getgroups(), default=os.getegid()))
    os.chown(path, *owner)
    kind(path)({"late": 1}, 40)
    kind(path).rewind(10)
    assert [(file.stat().st_uid, file.stat().st_gid) for file in tmp_path.iterdir()] == [owner] * 2


@needs_permissions
def test_a_pipe_takes_rows(kind):
    reading, writing = os.pipe()
    sink = kind(f"/dev/fd/{writing}")
    sink({"a": 1}, 1)
    sink({"a": 2}, 2)
    os.close(writing)
    with open(reading) as pipe:
        lines = pipe.read().splitlines()
    assert lines in (["step,a", "1,1", "2,2"], ['{"step": 1, "a": 1}', '{"step": 2, "a": 2}'])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize("case", ["stored line", "text", "array", "quotes"])
def test_huge_lines_under_a_cap_on_memory(kind, tmp_path, case):
    job = sys.executable, "-m", "tests.jobs.huge_line_job", kind.__name__, case, tmp_path / "log"
    outcome = run(*job, timeout=60)
    assert ("continued" if case == "quotes" else "64 MiB") in outcome
