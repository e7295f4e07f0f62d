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
