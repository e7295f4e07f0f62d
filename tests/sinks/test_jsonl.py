import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import INF, NAN


def test_strict_json(tmp_path):
    row = {"a": NAN, "b": np.int64(2), "c": {"d": np.float32(0.5)}, "e": np.array([[1, -INF]])}
    rlm.JSONL(tmp_path / "log")({**row, "f": [True]}, 1)
    wanted = '{"step": 1, "a": null, "b": 2, "c/d": 0.5, "e": [[1.0, null]], "f": [true]}\n'
    assert (tmp_path / "log").read_text() == wanted


@pytest.mark.parametrize("text", ['{\n "step": 1\n}\n', '[{"step": 1}]\n', '{"a": 1}\n'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match="line 1 is not"):
        rlm.JSONL(tmp_path / "log")({}, 2)


def test_a_whole_last_object_needs_no_line_end(tmp_path):
    (tmp_path / "log").write_text('{"step": 1}\n{"step": 2}')
    rlm.JSONL(tmp_path / "log")({}, 3)
    assert (tmp_path / "log").read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3}\n'
    (tmp_path / "log").write_text('{"step": 1}\n{"step": 2}')
    rlm.JSONL(tmp_path / "log").rewind(1)
    assert (tmp_path / "log.dropped").read_text() == '{"step": 2}\n'


def test_a_line_that_nests_without_end_is_named(tmp_path):
    (tmp_path / "log").write_text('{"step": 1}\n' + "[" * 50_000 + "\n")
    with pytest.raises(ValueError, match="line 2 is not one JSON object"):
        rlm.JSONL(tmp_path / "log")({}, 2)
