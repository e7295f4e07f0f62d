import copy
import io
import sys
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import NAN, pickled


def shown(row, step=1, **options):
    file = io.StringIO()
    rlm.Console(file, **options)(row, step)
    return file.getvalue().splitlines()[:-1]


def test_the_table():
    stats = {"mean": 21.456, "std": 3.0, "min": 9, "max": 40, "count": 1200}
    row = {
        "a/x": 1e-7,
        "r": stats,
        "b": {"損失": None},
        "a/td": np.array([1, NAN, 3]),
        "step": 12345.6,
    }
    assert shown(row, 2500) == [
        "step 2,500",
        "  r       21.46 ± 3  (min 9, max 40, count 1,200)",
        "  a/",
        "    x     1e-07",
        "    td    array (3,): mean 2, min 1, max 3",
        "  b/",
        "    損失  None",
        "  metrics/",
        "    step  12,346",
    ]


def test_keys_of_100_characters_stay_whole_and_control_characters_are_escaped():
    lines = shown({"k" * 99 + "1": 1, "k" * 99 + "2": 2, "a\nb": "\x1b[2J\u202e"})
    assert [line.split()[0][-2:] for line in lines[1:3]] == ["k1", "k2"]
    assert lines[3].split() == [r"a\nb", r"\x1b[2J\u202e"]


@pytest.mark.parametrize(
    ("step", "speed", "heading"),
    [
        (250, 0.2, "step 250 of 1,000  [#####...............] 25%  1:02:30 left"),
        (0, NAN, "step 0 of 1,000  [....................] 0%"),
        (1200, 5.0, "step 1,200 of 1,000  [####################] 100%"),
    ],
)
def test_progress(step, speed, heading):
    assert shown({"time/steps_per_second": speed}, step, total_steps=1e3)[0] == heading


def test_an_ascii_terminal():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    rlm.Console(file)({"é": {"mean": 1, "std": 2}}, 1)
    assert rb"\xe9  1 +/- 2" in file.buffer.getvalue()


def test_a_retry_after_a_failed_flush_prints_the_row_once():
    file = io.StringIO()
    console = rlm.Console(file)
    with mock.patch.object(file, "flush", side_effect=OSError), pytest.raises(OSError):  # noqa: PT011
        console({"a": 1}, 1)
    console({"a": 1}, 1)
    assert file.getvalue().count("step 1") == 1


def test_without_a_speed_in_the_row_it_keeps_time_itself():
    file = io.StringIO()
    console = rlm.Console(file, total_steps=1000)
    with mock.patch("time.monotonic", side_effect=[50, 60]):
        console({}, 400)
        console({}, 500)
    assert file.getvalue().split()[-2:] == ["0:00:50", "left"]


@pytest.mark.parametrize("value", [np.array([0.97]), np.array([[0.97]], np.float32), [0.97]])
def test_an_array_of_one_element_is_that_number(value):
    assert shown({"alpha": value})[1] == "  alpha  0.97"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (123_456_789, "123.5 MB"),
        (0, "0 MB"),
        (10**9, "1 GB"),
        (8.25e10, "82.5 GB"),
        (2 * 10**12, "2,000 GB"),
        (NAN, "nan"),
        (None, "None"),
        ({"mean": 2e9, "std": 5e6, "count": 3}, "2 GB ± 5 MB  (count 3)"),
    ],
)
def test_memory_is_shown_in_mb_or_gb(value, text):
    assert shown({"memory": {"gpu_peak_bytes": value}})[2] == f"    gpu_peak_bytes  {text}"


def test_other_counts_of_bytes_stay_numbers():
    lines = shown({"sent_bytes": 2_000_000, "memory/pages": 2_000_000})
    assert [line.split()[-1] for line in lines[1:]] == ["2,000,000", "memory/", "2,000,000"]


@pytest.mark.parametrize("key", ["{}", "a/{}", "{}/a"])
def test_a_huge_key_is_cut_as_a_value_is(key):
    lines = shown({key.format("k" * 10**7): "v" * 10**7, **dict.fromkeys(range(20), 1)})
    assert "k" * 100 + "..." in "".join(lines)
    assert max(map(len, lines)) < 220


def test_a_mean_without_a_deviation_or_beside_its_own_stem_keeps_its_line():
    lines = shown({"a/mean": 1, "a/max": 2, "b": 3, "b/mean": 4, "b/std": 5})
    assert " ".join(lines[1:]).split() == "b 3 a/ mean 1 max 2 b/ mean 4 std 5".split()  # noqa: SIM905


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_standard_stream_travels_by_name(duplicate, capsys):
    duplicate(rlm.Console(sys.stderr))({"a": 1}, 1)
    assert capsys.readouterr().err.startswith("step 1")


def test_a_copy_takes_its_speed_on_its_own_clock(capsys):
    console = rlm.Console(total_steps=1000)
    with mock.patch("time.monotonic", side_effect=[50, 900, 910]):
        console({}, 0)
        other = pickled(console)
        other({}, 400)
        other({}, 500)
    assert capsys.readouterr().out.split()[-2:] == ["0:00:50", "left"]


def test_a_deep_copy_shares_an_open_file(tmp_path):
    with open(tmp_path / "out", "w") as file:
        copy.deepcopy(rlm.Console(file))({}, 1)
    assert (tmp_path / "out").read_text() == "step 1\n\n"
