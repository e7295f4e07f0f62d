import contextlib
import os
import pathlib
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import CutOffComm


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


def test_later_steps_and_other_peoples_files_are_left_alone(tmp_path):
    others = ["model-3", "model-best", "model-000000000001.bak", "model-a-000000000001"]
    for name in others:
        write(tmp_path / name)
    checkpoints = rlm.Checkpoints(tmp_path, write)
    with pytest.warns(UserWarning, match="of a later step"):
        trained, _, restarted = map(checkpoints.save, (10**13, 5, 6))
    assert sorted(os.listdir(tmp_path)) == sorted([*others, trained.name, restarted.name])
    assert checkpoints.latest() == trained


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


def test_a_forgotten_communicator_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="every rank will write"):
        rlm.Checkpoints(tmp_path, write)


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
    assert os.listdir(tmp_path) == [paths[-1].name]


@pytest.mark.parametrize("writer", [write, write_folder])
def test_going_back_warns_once_and_rewind_ends_the_abandoned_run(tmp_path, writer):
    checkpoints = rlm.Checkpoints(tmp_path, writer, keep=None)
    for step in (2, 4, 6):
        checkpoints.save(step)
    with pytest.warns(UserWarning, match=r"model-0+6.*rewind\(3\)"):
        checkpoints.save(3)
    checkpoints.save(3)
    rlm.Checkpoints(tmp_path, writer, comm=CutOffComm(1, 2)).rewind(2)
    assert checkpoints.latest().name == "model-000000000006"
    for _ in range(2):
        checkpoints.rewind(2)
        assert checkpoints.latest().name == "model-000000000002"
        assert checkpoints.save(3) == checkpoints.latest()
    ends = ["2", "3", "3.dropped", "3.dropped.1", "4.dropped", "6.dropped"]
    assert sorted(os.listdir(tmp_path)) == [f"model-00000000000{end}" for end in ends]
    checkpoints.rewind(-1)
    assert checkpoints.latest() is None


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


@pytest.mark.parametrize("next_step", [1, 2])
def test_a_file_that_cannot_be_deleted_is_cleared_by_a_later_save(tmp_path, next_step):
    checkpoints = rlm.Checkpoints(tmp_path, write_folder)
    checkpoints.save(1)
    with refusing("unlink", "0"):
        for _ in range(2):
            assert checkpoints.save(next_step) == checkpoints.latest()
    assert steps(tmp_path) == [next_step]
    assert len(os.listdir(tmp_path)) > 1
    assert [checkpoints.save(3)] == list(tmp_path.iterdir())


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
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "weights")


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
