"""Real kills, real failed writes and real permissions."""

import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import rlmetrics as rlm
from tests.support import mpiexec, need_installed, run, run_together
from tests.support.logs import read_csv, read_jsonl

if sys.platform == "win32":
    pytest.skip("needs fork, POSIX signals, permissions and MPI", allow_module_level=True)

import resource

STOPPED_JOB = sys.executable, "-m", "tests.jobs.stopped_job"


def job(folder, *kill):
    return mpiexec(2, "-m", "tests.jobs.killable_job", folder, *kill)


def logs(folder):
    rows = read_csv(folder / "log.csv") + read_jsonl(folder / "log.jsonl")
    return [
        [item for item in row.items() if not item[0].startswith(("time/", "memory/"))]
        for row in rows
    ]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    need_installed("mpi4py")
    folder = tmp_path_factory.mktemp("unbroken")
    run(*job(folder))
    assert len(logs(folder)) == 20
    return logs(folder)


def random_kills(seed):
    """Each is a rank, and how far it comes, as a count of the calls that it makes."""
    rng = random.Random(seed)
    return [(f"random{rng.randrange(2)}", rng.randrange(2000, 9000)) for _ in range(2)]


@pytest.mark.distributed
@pytest.mark.parametrize(
    "kills",
    [
        [("rank1", 11), ("mid.tmp", 8), ("renaming.jsonl", 8), ("mid.jsonl", 14)],
        *map(random_kills, range(3)),
        [("mid.csv", 4)],
        [("mid.csv", 16)],
        [("mid.jsonl", 16)],
        [("renaming.csv", 10)],
        [("mid.ckpt", 12)],
        [("renaming.ckpt", 18)],
        [("mid.tmp", 2), ("mid.jsonl", 2)],
    ],
    ids=str,
)
def test_a_killed_and_resumed_run_leaves_the_same_logs(tmp_path, unbroken, kills):
    for kill in kills:
        ((code, out, err),) = run_together([job(tmp_path, *kill)])
        assert code != 0
        assert "Traceback" not in out + err
    run(*job(tmp_path))
    assert logs(tmp_path) == unbroken
    assert not list(tmp_path.glob(".*"))


@contextlib.contextmanager
def full_disk(folder):
    """The kernel refuses to let any file grow past 10 bytes more than the smallest log has."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = min(path.stat().st_size for path in folder.glob("log.*"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 10, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def unwritable(folder):
    user, paths = os.geteuid(), [folder, *folder.iterdir()]
    for path in paths:
        path.chmod(0o555)
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        yield
    finally:
        os.seteuid(user)
        for path in paths:
            path.chmod(0o755)


@pytest.fixture
def folder():
    """Unlike `tmp_path`, one that another user can reach."""
    path = Path(tempfile.mkdtemp())
    yield path
    shutil.rmtree(path)


@pytest.mark.parametrize("fault", [full_disk, unwritable])
@pytest.mark.parametrize("column", ["a", "late"])
def test_a_failing_disk_harms_nothing_earlier(folder, fault, column):
    def contents():
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    sinks = [rlm.CSV(folder / "log.csv"), rlm.JSONL(folder / "log.jsonl")]
    checkpoints = rlm.Checkpoints(folder, lambda path: path.write_bytes(b"w" * 999))
    with rlm.Logger(rlm.Metrics(), sinks) as logger:
        logger.write({"a": 0.1}, 1)
        checkpoints.save(1)
        before = contents()
        with fault(folder), pytest.warns(UserWarning, match="rows are kept") as caught:
            logger.write({column: 1 / 3}, 2)
        for step in (1, 2):
            with pytest.raises(OSError, match=r"too large|denied"), fault(folder):
                checkpoints.save(step)
        assert len(caught) == 2
        assert contents() == before
        logger.write({"a": 0.3}, 3)
    assert [int(row[0][1]) for row in logs(folder)] == [1, 2, 3] * 2


@pytest.mark.slow
def test_a_run_that_is_stopped_at_any_moment_leaves_the_logs_of_an_unbroken_one(tmp_path):
    need_installed("tensorboard")
    wanted = 150
    stops = json.loads(run(*STOPPED_JOB, "runs", tmp_path, wanted))
    assert sorted(stops) == ["SIGINT", "SIGKILL", "SIGTERM"]


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_folder_checkpoint(tmp_path):
    found = json.loads(run(*STOPPED_JOB, "folders", tmp_path))
    assert min(found["old"], found["new"], found["again"]) > 10
