import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import INF, NAN


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def test_a_late_column(path):
    sink = rlm.CSV(path)
    sink({"a": 1}, 1)
    sink({"a": 2, "b": 3}, 2)
    assert path.read_text() == "step,a,b\n1,1,\n2,2,3\n"


def test_reopened_with_keys_in_another_order(path):
    rlm.CSV(path)({"a": 1, "b": 2}, 1)
    rlm.CSV(path)({"b": 4, "a": 3}, 2)
    assert path.read_text() == "step,a,b\n1,1,2\n2,3,4\n"


def test_cells(path):
    row = {"a": np.ones(2), "b": -0.1, "c": NAN, "d": -INF, "e": None, "f": 2**70, "@g": "-1+1"}
    rlm.CSV(path)(row, 1)
    assert path.read_text() == f"step,b,c,d,e,f,'@g\n1,-0.1,nan,-inf,,{2**70},'-1+1\n"


texts = st.text("ab'\"=-,;\r\n\té", min_size=1, max_size=5)


@given(st.lists(st.dictionaries(texts.map(lambda text: f"{text}."), texts), max_size=4))
def test_any_text_comes_back_and_none_is_a_formula(tmp_path_factory, rows):
    rows = [{key.replace("\t", "").strip(): text for key, text in row.items()} for row in rows]
    path = tmp_path_factory.mktemp("csv") / "log.csv"
    for step, row in enumerate([{}, *rows]):
        rlm.CSV(path)(row, step)
    with open(path, newline="", encoding="utf-8") as file:
        header, _, *lines = csv.reader(file)
    assert not any(
        cell.startswith(("=", "-", "\t", "\r")) for line in [header, *lines] for cell in line
    )
    assert len(header) == 1 + len({key for row in rows for key in row})
    for row, line in zip(rows, lines, strict=True):
        cells = dict(zip(header, line, strict=True))
        order = [name for name in header[1:] if cells[name]]
        assert sorted((k.lstrip("'"), cells[k].lstrip("'")) for k in order) == sorted(
            (key.lstrip("'"), text.lstrip("'")) for key, text in row.items()
        )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"step","a"\r\n"1","2"\r\n', '"step","a",b\r\n"1","2",\r\n9,3,4\r\n'),
        ("step,a\r1,2\r", "step,a,b\r1,2,\r9,3,4\r"),
        ("a,notes,step\n2,mine,1.0\n,,\n", "a,notes,step,b\n2,mine,1.0,\n,,\n3,,9,4\n"),
        ("step,a,,\n1E+00\n", "step,a,,,b\n1E+00,,,,\n9,3,,,4\n"),
        ("\ufeff", "\ufeffstep,a,b\n9,3,4\n"),
    ],
)
def test_what_a_spreadsheet_saved_is_continued(path, before, after):
    path.write_bytes(before.encode())
    rlm.CSV(path)({"a": 3, "b": 4}, 9)
    assert path.read_bytes().decode() == after


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step;a\n1;2,5\n", "semicolons"),
        ('"step";"a"\n1;2\n', "semicolons"),
        ("step\ta\n1\t2\n", "tabs"),
        ("Run 7,\nstep,a\n1,2\n", "title row"),
        ("step, a\n1, 2\n", "spaces around"),
        ("STEP ,A\n", "must be spelled"),
        ("step,a,a\n", "'a' twice"),
        ("step,a\n1,2,5\n", "3 cells"),
        ('step,a\n"1,000",2\n', "'1,000', not a whole number"),
        ('step,a\n1,"x\n2,3\n', "never closed"),
        ('step,a\n1,5"x"\n', "quote out of place"),
        ('step,a\n1,5" disk\n', "quote out of place"),
    ],
)
def test_what_cannot_be_continued_is_named(path, text, cause):
    path.write_text(text)
    with pytest.raises(ValueError, match=cause):
        rlm.CSV(path)({"a": 1}, 9)
    assert path.read_text() == text


def test_a_kill_inside_a_cell_whose_lines_start_with_numbers(path):
    path.write_text('step,a\n1,"grid:\n0,1,0\n1,')
    with pytest.warns(UserWarning, match="no line end"):
        rlm.CSV(path)({"a": 1}, 1)
    assert path.read_text() == "step,a\n1,1\n"
