import csv
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.support import INF, NAN, need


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
    assert (
        path.read_text()
        == f"""step,a,b,c,d,e,f,'@g\n1,"[1.0, 1.0]",-0.1,nan,-inf,,{2**70},'-1+1\n"""
    )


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
        assert sorted((bare(k), bare(cells[k])) for k in order) == sorted(
            (bare(key), bare(text)) for key, text in row.items()
        )


def bare(text):
    """Without apostrophes where a spreadsheet could start a cell."""
    return re.sub(r"(^|[;\t\r\n])'+", r"\1", text)


@pytest.mark.parametrize(
    "text", ["x;=1+2", "\uff1d1+2", "x\t@a", 'x;"+a', "x,-1+2", "x\n=1+2", "x\n-1+cmd|a", ";'=1"]
)
@pytest.mark.parametrize("header", ["step,a\n", "step;a\n", "step\ta\n"])
def test_no_formula_appears_whichever_separator_a_spreadsheet_expects(path, header, text):
    path.write_text(header)
    for step in (1, 2):
        rlm.CSV(path)({"a": text, text: 1}, step)
    for separator in ",;\t":
        with open(path, newline="", encoding="utf-8") as file:
            lines = list(csv.reader(file, delimiter=separator))
        assert not [c for line in lines for c in line if c.startswith(tuple("=+-@\uff1d"))]
        assert separator != header[4] or [len(line) for line in lines] == [3, 3, 3]


@pytest.mark.parametrize("separator", ",;")
def test_no_formula_appears_inside_a_list(path, separator):
    path.write_text(f"step{separator}a\n")
    rlm.CSV(path)({"a": ['x",=1;=2', "\\", -1, ""]}, 1)
    other = ",;".replace(separator, "")
    with open(path, newline="") as file:
        _, (_, cell) = csv.reader(file, delimiter=separator)
    assert json.loads(cell) == ['x",=1;=2'.replace(other, f"{other}'"), "\\", -1, ""]


def test_a_list_in_a_text_is_left_as_it_is(path):
    rlm.CSV(path)({"a": "Plan:\n- go left, then up\n- stop"}, 1)
    assert path.read_text() == 'step,a\n1,"Plan:\n- go left, then up\n- stop"\n'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"step","a"\r\n"1","2"\r\n', '"step","a",b\r\n"1","2",\r\n9,3,4\r\n'),
        ("step,a\r1,2\r", "step,a,b\r1,2,\r9,3,4\r"),
        ("a,notes,step\n2,mine,1.0\n,,\n", "a,notes,step,b\n2,mine,1.0,\n,,\n3,,9,4\n"),
        ("step,a,,\n1E+00\n", "step,a,,,b\n1E+00,\n9,3,,,4\n"),
        ("\ufeff", "\ufeffstep,a,b\n9,3,4\n"),
        ("step;a\n1;2,5\n", "step;a;b\n1;2,5;\n9;3;4\n"),
        ('"step";"a"\n1;2\n', '"step";"a";b\n1;2;\n9;3;4\n'),
        ("step\ta\n1\t2\n", "step\ta\tb\n1\t2\t\n9\t3\t4\n"),
        ("sep=|\nstep|a\n", "sep=|\nstep|a|b\n9|3|4\n"),
        ("Run 7,\nstep,a\n1,2\n", "Run 7,\nstep,a,b\n1,2,\n9,3,4\n"),
        ('A 5" disk\n\n# x,step\nstep,a\n', 'A 5" disk\n\n# x,step\nstep,a,b\n9,3,4\n'),
        ("# seed 1\n", "# seed 1\nstep,a,b\n9,3,4\n"),
        ("step,a\n1,2\n# lr, halved\n", "step,a,b\n1,2,\n# lr, halved\n9,3,4\n"),
        ('step,a,b\n# see,"b\n1,2,3\n', 'step,a,b\n# see,"b\n1,2,3\n9,3,4\n'),
        ('"My run\nstep,a,b\n1,2,3\n', '"My run\nstep,a,b\n1,2,3\n9,3,4\n'),
        ("a, Step, step\n", "a, Step, step,b\n3,,9,4\n"),
        ("a,step\n  ", "a,step,b\n  \n3,9,4\n"),
        ("#,step,a\n", "#,step,a,b\n,9,3,4\n"),
        ("step, a\n1, 2\n", "step, a,b\n1, 2,\n9,3,4\n"),
        ("b , step , a\n", "b , step , a\n4,9,3\n"),
        ("STEP ,A\n", "STEP ,A,a,b\n9,,3,4\n"),
        ("Step,step, a,a\n", "Step,step, a,a,b\n,9,,3,4\n"),
        ('step," a"\n', 'step," a",a,b\n9,,3,4\n'),
        ("step,a", "step,a,b\n9,3,4\n"),
        ("b,a,step", "b,a,step\n4,3,9\n"),
        ("step", "step,a,b\n9,3,4\n"),
        ("step,a,b\n1,2,3", "step,a,b\n1,2,3\n9,3,4\n"),
        ("step;a\r\n1;", "step;a;b\r\n1;;\r\n9;3;4\r\n"),
        ("42,\nstep,a\n1,2\n", "42,\nstep,a,b\n1,2,\n9,3,4\n"),
        ('"My" run\nstep,a,b\n', '"My" run\nstep,a,b\n9,3,4\n'),
        ('step,a\n1,5" disk\n', 'step,a,b\n1,5" disk,\n9,3,4\n'),
        ('step;a;b\n1;"x\nstep,a";\n', 'step;a;b\n1;"x\nstep,a";\n9;3;4\n'),
        ("step,a,b\r\r\n1,2,3\r\r\n", "step,a,b\r\r\n1,2,3\r\r\n9,3,4\r\n"),
        ("step,a\r\r\n1,2\r\r\n", "step,a,b\r\r\n1,2,\r\r\n9,3,4\r\n"),
        ("step,a,b\r\n1,2,3\r", "step,a,b\r\n1,2,3\r\n9,3,4\r\n"),
    ],
)
def test_what_a_spreadsheet_saved_is_continued(path, before, after):
    path.write_bytes(before.encode())
    rlm.CSV(path)({"a": 3, "b": 4}, 9)
    assert path.read_bytes().decode() == after


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time/fps,time/total_timesteps\n90,2048\n", "none of its columns is 'step'"),
        ('#{"t_start": 1.5, "env_id": "a"}\nr,l,t\n9.0,9,0.1\n', "none of its columns is 'step'"),
        ("r,l,t", "none of its columns is 'step'"),
        ('step,"a"b\n', "quote out of place"),
        ('"a\nb",step\n1,2\n', "line end"),
        ('a, "step"\n', "quote out of place"),
        ("Wall time,Step,Value\n1.5,10,0.5\n", "none of its columns is 'step'"),
        ("lr,schedule\n1,2\n3,step\n", "none of its columns is 'step'"),
        ("step;a\n1.000;2\n", "'1.000', not a whole number"),
        ("step,a,a\n", "'a' twice"),
        ("step,a\n1,2,5\n", "3 cells"),
        ('step,a\n"1,000",2\n', "'1,000', not a whole number"),
        ('step,a\n1,"5"x\n', "quote out of place"),
        ('step,a\n1,"oops\n2,5\n3,6\n', "line 2 opens a quote"),
    ],
)
def test_what_cannot_be_continued_is_named(path, text, cause):
    path.write_text(text)
    with pytest.raises(ValueError, match=cause):
        rlm.CSV(path)({"a": 1}, 9)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("before", "line"),
    [
        ("step;a\n1;2,5\n", "9;0,5"),
        ("step;a\n1;2.5\n", "9;0.5"),
        ("step;a\n1;2\n", "9;0,5"),
        ("step;version;b;c;a\n1;3.1;2,5;2,5;\n", "9;;;;0,5"),
        ('"step";"a"\n"1";"2.5"\n', "9;0.5"),
        ("step;a\n1,00;2\n", "9;0,5"),
        ("step\ta\n1\t2\n", "9\t0.5"),
        ("step\ta\n1\t-2,5E-03\n", "9\t0,5"),
        ("step;b;a\n1;2.5;2,5\n", "9;;0,5"),
        ("step;b;a\n1;1.000;2\n", "9;;0,5"),
        ('step,a\n1,"2,5"\n', '9,"0,5"'),
        ('step,a\n1,"2,500"\n', "9,0.5"),
        ('step,text,a\n1,"2,5",\n', "9,,0.5"),
    ],
)
def test_the_decimal_mark_is_the_one_that_the_numbers_use(path, before, line):
    path.write_text(before)
    rlm.CSV(path)({"a": 0.5}, 9)
    assert path.read_text() == f"{before}{line}\n"


@pytest.mark.parametrize(("sep", "decimal"), [(";", ","), (";", "."), ("\t", ","), ("\t", ".")])
def test_a_form_lasts_through_late_columns_rewinds_and_reopening(path, sep, decimal):
    pandas, form = need("pandas"), {"sep": sep, "decimal": decimal}
    table = pandas.DataFrame({"Step": [1, 2], " a": [0.5, 1.5]}).to_csv(index=False, **form)
    path.write_bytes(f"My run\n{table}".replace("\n", "\r\n").encode())
    rlm.CSV(path).rewind(1)
    rlm.CSV(path)({"a": 2.5, "version": "3.1", "pair": "1,2"}, 3)
    rlm.CSV(path)({"late": 1.5e-9, "a": NAN, "version": "x;y"}, 4)
    frame = pandas.read_csv(path, skiprows=1, dtype={"pair": str}, **form)
    assert frame.astype(object).where(frame.notna(), -1).to_dict("list") == {
        "Step": [1, 3, 4],
        " a": [0.5, 2.5, -1],
        "version": [-1, "3.1", "x;y"],
        "pair": [-1, "1,2", -1],
        "late": [-1, -1, 1.5e-9],
    }
    assert path.read_bytes().count(b"\r\n") == path.read_bytes().count(b"\n") == 5


def test_keys_that_differ_by_spaces_or_cannot_be_encoded(path):
    for step, key in enumerate(["loss ", "loss", "\ud800", "loss ", "\ud800"]):
        rlm.CSV(path)({key: 1}, step)
    assert path.read_text() == 'step,"loss ",loss,\\ud800\n0,1,,\n1,,1,\n2,,,1\n3,1,,\n4,,,1\n'


def test_following_the_advice_continues_another_tools_log(path):
    path.write_text("time/fps,step\n90,2048\n")
    rlm.CSV(path)({"time": {"fps": 80}}, 4096)
    assert path.read_text() == "time/fps,step\n90,2048\n80,4096\n"


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (np.array([0.97]), "0.97"),
        (np.array([[[3]]], np.int8), "3"),
        ([0.97], "0.97"),
        ((True,), "True"),
        ([2**70], str(2**70)),
        (np.ma.masked_all(1), "nan"),
    ],
)
def test_an_array_of_one_element_is_that_number(path, value, cell):
    rlm.CSV(path)({"alpha": value}, 5)
    assert path.read_text() == f"step,alpha\n5,{cell}\n"


def test_a_tensor_of_one_element_is_that_number(path):
    rlm.CSV(path)({"alpha": need("torch").tensor([0.5], requires_grad=True)}, 5)
    assert path.read_text() == "step,alpha\n5,0.5\n"


def test_ever_new_columns_come_back(path):
    sink = rlm.CSV(path)
    rows = [{f"prompt{step}/{i}": f"{step},{i}" for i in range(8)} for step in range(40)]
    for step, row in enumerate(rows):
        sink(row, step)
    with open(path, newline="") as file:
        found = list(csv.DictReader(file, restval="missing"))
    filled = [{name: cell for name, cell in row.items() if cell} for row in found]
    assert filled == [{"step": str(step), **row} for step, row in enumerate(rows)]


cells = st.text('a1#",;\t|\r\n ', max_size=3)


@given(st.lists(st.none() | st.lists(cells, max_size=3), max_size=5), st.sampled_from(",;\t|"))
def test_a_new_column_adds_a_cell_to_each_row_and_changes_none(tmp_path_factory, lines, separator):
    rows = [["", ""] if line is None else ["7", *line] for line in lines]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["step", "a", "b", "c"], *rows])
    path = tmp_path_factory.mktemp("csv") / "log.csv"
    path.write_bytes(text.getvalue().encode())
    rlm.CSV(path)({"new": 1}, 9)
    with open(path, newline="") as file:
        header, *found, last = csv.reader(file, delimiter=separator)
    assert (header, last) == (["step", "a", "b", "c", "new"], ["9", "", "", "", "1"])
    assert found == [[*row, ""] if row[0] else row for row in rows]


@pytest.mark.parametrize(
    "torn",
    [
        b"1",
        b"1,2",
        b'1,2,"table\n1,2\n3,4',
        b'1,2,"x\n2,3\n',
        b"1,2,\xc3",
        b"1,2,3\0\0",
        b'1,2,"x"\0',
    ],
)
def test_a_last_row_that_is_not_whole_is_moved_out(path, torn):
    path.write_bytes(b"step,a,b\n" + torn)
    with pytest.warns(UserWarning, match="not whole"):
        rlm.CSV(path)({"a": 1}, 1)
    assert path.read_text() == "step,a,b\n1,1,\n"
    assert path.with_suffix(".csv.dropped").read_bytes() == b"step,a,b\n" + torn


@pytest.mark.parametrize("header", ["step,q\n", "step;q\n", "step\tq\n"])
@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ([1, -2], [1, -2]),
        ([], []),
        (np.array([[0.5, NAN], [INF, -INF]]), [[0.5, None], ["Infinity", "-Infinity"]]),
        ([2**70, 1], [2**70, 1]),
        (["é", None, [1]], ["é", None, [1]]),
        ([1, None, -2, -INF, "-a"], [1, None, -2, "-Infinity", "-a"]),
    ],
)
def test_a_vector_is_one_cell_of_json(path, header, value, wanted):
    path.write_text(header)
    rlm.CSV(path)({"q": value}, 1)
    with open(path, newline="", encoding="utf-8") as file:
        _, (_, cell) = csv.reader(file, delimiter=header[4])
    assert cell == json.dumps(wanted, ensure_ascii=False)


def test_a_long_vector_lasts_through_a_new_column_and_a_rewind(path):
    limit = csv.field_size_limit()
    rlm.CSV(path)({"q": np.arange(100_000)}, 1)
    rlm.CSV(path)({"late": 1}, 2)
    rlm.CSV(path).rewind(1)
    assert path.read_text() == f'step,q,late\n1,"{list(range(100_000))}",\n'
    assert csv.field_size_limit() == limit < 200_000


def test_a_name_whose_apostrophe_a_spreadsheet_took_keeps_its_column(path):
    path.write_text("step,-loss\n")
    rlm.CSV(path)({"-loss": 1}, 1)
    assert path.read_text() == "step,-loss\n1,1\n"


def test_keys_that_differ_by_spaces_stay_apart_when_their_quotes_are_gone(path):
    path.write_text("step,loss \n")
    sink = rlm.CSV(path)
    sink({"loss": 1, "loss ": 2}, 1)
    sink({"loss ": 3}, 2)
    assert path.read_text() == "step,loss ,loss\n1,2,1\n2,3,\n"
