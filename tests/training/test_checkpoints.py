import os
import pathlib
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import Seat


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
    checkpoints = rlm.Checkpoints(tmp_path, write, comm=Seat(1, 2))
    assert (checkpoints.save(1), os.listdir(tmp_path)) == (None, [])
    assert rlm.Checkpoints(tmp_path, write, comm=Seat(0, 2)).save(1) == checkpoints.latest()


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
    rlm.Checkpoints(tmp_path, writer, comm=Seat(1, 2)).rewind(2)
    assert checkpoints.latest().name == "model-000000000006"
    for _ in range(2):
        checkpoints.rewind(2)
        assert checkpoints.latest().name == "model-000000000002"
        assert checkpoints.save(3) == checkpoints.latest()
    ends = ["2", "3", "3.dropped", "3.dropped.1", "4.dropped", "6.dropped"]
    assert sorted(os.listdir(tmp_path)) == [f"model-00000000000{end}" for end in ends]
    checkpoints.rewind(-1)
    assert checkpoints.latest() is None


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
