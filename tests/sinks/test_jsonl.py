import datetime

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, NAN, need
from tests.support.logs import read_jsonl


def test_strict_json(tmp_path):
    row = {"a": NAN, "b": np.int64(2), "c": {"d": np.float32(0.5)}, "e": np.array([[1, NAN]])}
    rlm.JSONL(tmp_path / "log")({**row, "f": [True]}, 1)
    wanted = '{"step": 1, "a": null, "b": 2, "c/d": 0.5, "e": [[1.0, null]], "f": [true]}\n'
    assert (tmp_path / "log").read_text() == wanted


@pytest.mark.parametrize("text", ['{\n "step": 1\n}\n', '[{"step": 1}]\n', '{"a": 1}\n'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match=r"line 1.* is not"):
        rlm.JSONL(tmp_path / "log")({}, 2)


def test_a_whole_last_object_needs_no_line_end(tmp_path):
    (tmp_path / "log").write_text('{"step": 1}\n{"step": 2}')
    rlm.JSONL(tmp_path / "log")({}, 3)
    assert (tmp_path / "log").read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3}\n'


def test_a_line_that_nests_without_end_is_named(tmp_path):
    (tmp_path / "log").write_text('{"step": 1}\n' + "[" * 50_000 + "\n")
    with pytest.raises(ValueError, match="line 2 is not one JSON object"):
        rlm.JSONL(tmp_path / "log")({}, 2)


@pytest.mark.parametrize(
    "text",
    [
        '{"_step": 1, "loss": 0.5}\n{"_step": 2, "loss": 0.25}\n',
        '\ufeff\r\n{"_step": 1}\r\n\r\n{"inner": {"step": 2}}\r\n{"_st',
        '{"_step": 1}',
    ],
)
def test_another_tools_log_is_said_to_have_no_step(tmp_path, text):
    (tmp_path / "log").write_bytes(text.encode())
    sink = rlm.JSONL(tmp_path / "log")
    for call in (lambda: sink({}, 3), lambda: sink.rewind(0)):
        with pytest.raises(ValueError, match=r'_step.*not an object with a "step".*rename'):
            call()
    assert (tmp_path / "log").read_bytes() == text.encode()


def test_following_the_advice_continues_another_tools_log(tmp_path):
    (tmp_path / "log").write_text('{"loss": 0.5, "step": 1}\n')
    rlm.JSONL(tmp_path / "log")({"loss": 0.25}, 2)
    assert (tmp_path / "log").read_text().splitlines()[1] == '{"step": 2, "loss": 0.25}'


@pytest.mark.parametrize(
    ("text", "number"), [('{"seed": 1}\n{"step": 1}\n', 1), ('{"step": 1}\n{"seed": 1}\n', 2)]
)
def test_one_line_without_a_step_is_named(tmp_path, text, number):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match=f"line {number}.*seed"):
        rlm.JSONL(tmp_path / "log")({}, 2)


@pytest.mark.parametrize("step", ['"1000"', "1.5"])
def test_a_step_that_is_no_whole_number_is_shown(tmp_path, step):
    (tmp_path / "log").write_text(f'{{"step": {step}}}\n')
    with pytest.raises(ValueError, match=f"line 1, .*{step}.*whole number"):
        rlm.JSONL(tmp_path / "log")({}, 2000)


@pytest.mark.parametrize("wrap", [list, np.array, lambda items: np.array(items, np.float16)])
def test_infinities_are_told_from_nan(tmp_path, wrap):
    rlm.JSONL(tmp_path / "log")({"a": INF, "b": -INF, "c": NAN, "d": wrap([INF, -INF, NAN])}, 1)
    wanted = ["Infinity", "-Infinity", None]
    assert read_jsonl(tmp_path / "log") == [{"step": 1, **dict(zip("abc", wanted)), "d": wanted}]


def test_what_json_has_no_type_for_is_written_as_text(tmp_path):
    day = datetime.date(2020, 1, 2)
    rlm.JSONL(tmp_path / "log")({"day": day, "mixed": [day, {3: np.ones(1), "x": INF}]}, 1)
    mixed = ["2020-01-02", {"3": [1.0], "x": "Infinity"}]
    assert read_jsonl(tmp_path / "log") == [{"step": 1, "day": "2020-01-02", "mixed": mixed}]


def test_an_object_is_written_alike_in_every_process(tmp_path):
    row = {"thing": object(), "inside": [print, lambda: 0], "set": set("badcfe")}
    rlm.JSONL(tmp_path / "log")({**row, "text": "<a at 0x1f>"}, 1)
    (found,) = read_jsonl(tmp_path / "log")
    assert found["inside"][1].endswith("<lambda>>")
    assert [found[name] for name in ("thing", "set", "text")] == [
        "<object object>",
        list("abcdef"),
        "<a at 0x1f>",
    ]


def test_a_data_frame_with_text_keeps_all_its_rows(tmp_path):
    frame = need("pandas").DataFrame({"prompt": [f"p{i}" for i in range(100)], "reward": 0.5})
    rlm.JSONL(tmp_path / "log")({"samples": frame, "prompts": frame["prompt"]}, 1)
    (found,) = read_jsonl(tmp_path / "log")
    assert found["samples"] == [[f"p{i}", 0.5] for i in range(100)]
    assert found["prompts"] == [f"p{i}" for i in range(100)]


def test_a_list_that_contains_itself_through_a_dict_is_refused(tmp_path):
    items = []
    items.append({"again": items})
    with pytest.raises(ValueError, match="contain itself"):
        rlm.JSONL(tmp_path / "log")({"items": items}, 1)
