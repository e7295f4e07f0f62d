import contextlib
import os
import pathlib
import threading
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import CutOffComm, pickled


def write(path):
    path.write_text("weights")


def steps(folder):
    return [int(path.stem.rpartition("-")[2]) for path in sorted(folder.glob("model-*"))]


@pytest.mark.parametrize(
    ("keep", "kept"), [(1, [100]), (2, [10, 100]), (None, [9, 10, 100]), (0, [])]
)
def test_keep(tmp_path, keep, kept):
    checkpoints = rlm.Checkpoints(tmp_path / "new", write, keep=keep, suffix=".pt")
    assert checkpoints.latest() is None
    paths = [checkpoints.save(step) for step in (9, 10, 100)]
    assert steps(tmp_path / "new") == kept
    assert (
        checkpoints.latest()
        == paths[-1]
        == (tmp_path / "new/model-000000000100.pt" if kept else None)
    )


def test_other_peoples_files_are_left_alone(tmp_path):
    others = ["model-3", "model-best", "model-000000000001.bak", "model-a-000000000001"]
    for name in others:
        write(tmp_path / name)
    checkpoints = rlm.Checkpoints(tmp_path, write)
    checkpoints.save(2)
    last = checkpoints.save(10**13)
    assert sorted(os.listdir(tmp_path)) == sorted([*others, last.name])
    assert checkpoints.latest() == last


def test_only_rank_0_writes(tmp_path):
    checkpoints = rlm.Checkpoints(tmp_path, write, comm=CutOffComm(1, 2))
    assert (checkpoints.save(1), os.listdir(tmp_path)) == (None, [])
    assert rlm.Checkpoints(tmp_path, write, comm=CutOffComm(0, 2)).save(1) == checkpoints.latest()


def test_a_writer_that_adds_an_extension_needs_the_suffix(tmp_path):
    with pytest.raises(ValueError, match="pass that as suffix"):
        rlm.Checkpoints(tmp_path, np.savez).save(1)
    assert rlm.Checkpoints(tmp_path, np.savez, suffix=".npz").save(1).exists()
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("options", [{"keep": -1}, {"name": "a/b"}, {"suffix": 3}])
def test_bad_arguments(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        rlm.Checkpoints(tmp_path, write, **options)


def test_an_overlapping_save_that_crashes_harms_no_good_file(tmp_path):
    def crash(path):
        path.write_text("hal")
        raise KeyboardInterrupt

    def write_while_another_crashes(path):
        write(path)
        with mock.patch("shutil.rmtree"), pytest.raises(KeyboardInterrupt):
            rlm.Checkpoints(tmp_path, crash).save(2)

    assert rlm.Checkpoints(tmp_path, write_while_another_crashes).save(2).read_text() == "weights"


def write_folder(path):
    (path / "shards").mkdir(parents=True)
    write(path / "shards/0")


def test_folders_are_saved_pruned_and_found(tmp_path):
    checkpoints = rlm.Checkpoints(tmp_path, write_folder, keep=2)
    paths = [checkpoints.save(step) for step in (1, 2, 3, 3)]
    assert sorted(tmp_path.iterdir()) == paths[1:3]
    assert (checkpoints.latest() / "shards/0").read_text() == "weights"
    assert rlm.Checkpoints(tmp_path, write).save(3).is_file()
    assert checkpoints.save(3).is_dir()
    assert checkpoints.latest() == paths[-1]


@contextlib.contextmanager
def refusing(function, name):
    """As on Windows, `os.<function>` fails on a path in which something called `name` is open."""
    real = getattr(os, function)

    def refuse(path, *arguments, **options):
        path = pathlib.Path(path)
        if path.name == name or (function == "replace" and (path / name).exists()):
            raise PermissionError(13, "The file is being used by another process", str(path))
        return real(path, *arguments, **options)

    with mock.patch.object(os, function, refuse):
        yield


@pytest.mark.parametrize("writer", [write, write_folder])
def test_a_checkpoint_that_cannot_be_renamed_is_pruned_by_a_later_save(tmp_path, writer):
    checkpoints = rlm.Checkpoints(tmp_path, writer)
    with refusing("replace", checkpoints.save(1).name):
        assert checkpoints.save(2) == checkpoints.latest()
        assert checkpoints.save(3) == checkpoints.latest()
    assert steps(tmp_path) == [1, 3]
    assert [checkpoints.save(4)] == list(tmp_path.iterdir())


def test_a_run_may_keep_open_the_checkpoint_that_a_kill_left_hidden(tmp_path):
    checkpoints = rlm.Checkpoints(tmp_path, write_folder)
    name = checkpoints.save(1).name
    (tmp_path / ".model.replaced").mkdir()
    hidden = (tmp_path / name).rename(tmp_path / ".model.replaced" / name)
    assert checkpoints.latest() == hidden
    with refusing("replace", name):
        for _ in range(2):
            assert checkpoints.save(2) == checkpoints.latest()
    assert (hidden / "shards/0").read_text() == "weights"
    assert [checkpoints.save(3)] == list(tmp_path.iterdir())


def test_a_save_that_cannot_replace_its_own_step_raises_and_keeps_the_old_one(tmp_path):
    old = rlm.Checkpoints(tmp_path, write).save(1)
    with refusing("replace", old.name), pytest.raises(PermissionError):
        rlm.Checkpoints(tmp_path, lambda path: path.write_text("newer")).save(1)
    assert (list(tmp_path.glob("model*")), old.read_text()) == ([old], "weights")


@pytest.mark.parametrize(("writer", "inside"), [(write, ""), (write_folder, "shards/0")])
def test_saving_while_an_old_checkpoint_is_open(tmp_path, writer, inside):
    """Only Windows keeps an open file from being renamed or deleted."""
    checkpoints = rlm.Checkpoints(tmp_path, writer)
    with open(checkpoints.save(1) / inside) as old:
        assert checkpoints.save(2) == checkpoints.latest()
        assert old.read() == "weights"
    assert [checkpoints.save(3)] == list(tmp_path.iterdir())


def test_rewind_makes_no_folder(tmp_path):
    rlm.Checkpoints(tmp_path / "new", write).rewind(0)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("kind", [str, pathlib.Path])
@pytest.mark.parametrize(
    "build", [rlm.CSV, rlm.JSONL, rlm.TensorBoard, lambda url: rlm.Checkpoints(url, write)]
)
def test_a_url_is_not_taken_for_a_folder(kind, build):
    for url in ("s3://bucket/log.csv", "gs://bucket/run", "simplecache::s3://bucket"):
        with pytest.raises(ValueError, match="must be a local path"):
            build(kind(url))


@pytest.mark.parametrize("path", ["C:/runs", "runs/12:/a", "12:30/a", "./s3:/a"])
def test_a_colon_does_not_make_a_url(path):
    assert rlm.Checkpoints(path, write).latest() is None


def saving(folder, text, *, as_folder=False, **options):
    def write_text(path):
        if as_folder:
            path.mkdir()
        (path / "text" if as_folder else path).write_text(text)

    return rlm.Checkpoints(folder, write_text, **options)


def texts(folder):
    """What each checkpoint holds, by its name without the prefix and the zeros."""
    files = {path: path / "text" if path.is_dir() else path for path in folder.iterdir()}
    return {path.name.lstrip("model-0"): file.read_text() for path, file in files.items()}


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_second_run_sets_the_first_ones_checkpoint_aside(tmp_path, as_folder):
    saving(tmp_path, "first", as_folder=as_folder).save(1000)
    second = saving(tmp_path, "second", as_folder=as_folder)
    for step in (100, 200, 1000, 1000):
        assert second.save(step) == second.latest()
    assert texts(tmp_path) == {"1000": "second", "1000.dropped": "first"}
    saving(tmp_path, "third", as_folder=as_folder).save(1000)
    second.save(1000)
    aside = {"1000.dropped": "first", "1000.dropped.1": "second", "1000.dropped.2": "third"}
    assert texts(tmp_path) == {"1000": "second", **aside}


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("keep", [1, 3])
def test_a_second_run_deletes_none_of_a_run_that_went_further(tmp_path, as_folder, keep):
    first = saving(tmp_path, "first", as_folder=as_folder, keep=3)
    for step in (100, 200, 300):
        first.save(step)
    second = saving(tmp_path, "second", as_folder=as_folder, keep=keep)
    for step in (250, 350, 450, 550):
        second.save(step)
    aside = dict.fromkeys(["100.dropped", "200.dropped", "300.dropped"], "first")
    assert texts(tmp_path) == aside | dict.fromkeys(["350", "450", "550"][-keep:], "second")


def test_a_run_that_resumes_goes_on_pruning_its_own(tmp_path):
    for step in range(100, 600, 100):
        checkpoints = saving(tmp_path, "own", keep=2)
        checkpoints.save(step)
    checkpoints.save(450)  # Going back behind its own step shows no other run.
    checkpoints.save(600)
    assert sorted(texts(tmp_path)) == ["450", "500.dropped", "600"]


def test_a_copy_has_written_nothing(tmp_path):
    checkpoints = rlm.Checkpoints(tmp_path, write)
    checkpoints.save(1)
    pickled(checkpoints).save(1)
    assert sorted(texts(tmp_path)) == ["1", "1.dropped"]


def test_a_save_that_fails_sets_nothing_aside(tmp_path):
    saving(tmp_path, "first").save(9)
    for step in (1, 9):
        with pytest.raises(ZeroDivisionError):
            rlm.Checkpoints(tmp_path, lambda path: 1 / 0).save(step)
    assert texts(tmp_path) == {"9": "first"}


@pytest.mark.parametrize("as_folder", [False, True])
def test_rewind_sets_later_steps_aside_on_rank_0(tmp_path, as_folder):
    checkpoints = saving(tmp_path, "a", as_folder=as_folder, keep=None)
    for step in (2, 3, 4):
        checkpoints.save(step)
    saving(tmp_path, "b", comm=CutOffComm(1, 2)).rewind(2)
    assert checkpoints.latest().name == "model-000000000004"
    checkpoints.rewind(2)
    assert checkpoints.latest().name == "model-000000000002"
    checkpoints.save(3)
    checkpoints.rewind(-1)
    assert sorted(texts(tmp_path)) == ["2.dropped", "3.dropped", "3.dropped.1", "4.dropped"]
    assert checkpoints.latest() is None


def test_a_slow_save_spares_the_later_one_that_overtook_it(tmp_path):
    def write_slowly(path):
        if path.name.endswith("1"):
            other = threading.Thread(target=checkpoints.save, args=[2], daemon=True)
            other.start()
            other.join(20)
        write(path)

    checkpoints = rlm.Checkpoints(tmp_path, write_slowly)
    checkpoints.save(1)
    assert texts(tmp_path) == {"1": "weights", "2": "weights"}


def test_a_file_that_cannot_be_deleted_stops_no_save_and_the_next_run_clears_it(tmp_path):
    checkpoints = rlm.Checkpoints(tmp_path, write_folder)
    checkpoints.save(1)
    with refusing("unlink", "0"):
        assert checkpoints.save(2) == checkpoints.latest()
    assert steps(tmp_path) == [2]
    assert [rlm.Checkpoints(tmp_path, write).save(3)] == list(tmp_path.iterdir())
