"""Every script in docs/examples/ runs, and says what it should."""

import importlib
import re
import shutil
import sys

import numpy as np
import pytest

from tests.support import (
    NAN,
    ROOT,
    free_port,
    mpiexec,
    need,
    need_installed,
    run,
    started,
    torchrun,
)
from tests.support.logs import column, read_csv, read_jsonl

gym = need("gymnasium")
EXAMPLES = ROOT / "docs/examples"


def python(script, *arguments):
    return sys.executable, EXAMPLES / script, *arguments


def distributed(value):
    return pytest.param(value, marks=pytest.mark.distributed)


def test_no_example_lacks_a_test():
    paths = *ROOT.glob("tests/docs/test_*example*.py"), *ROOT.glob("tests/recipes/test_*.py")
    tests = "".join(path.read_text() for path in paths)
    untested = {path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in tests}
    assert untested == {"local_ray" + ".py"}  # The helper that the Ray examples start Ray with.


@pytest.mark.distributed
def test_rollouts_prints_the_pooled_numbers_however_it_runs():
    need_installed("mpi4py")
    printed = run(*python("rollouts.py"))
    assert printed == run(*python("rollouts.py", "--workers", 1))
    assert printed == run(*mpiexec(4, EXAMPLES / "rollouts.py"))
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=200)
    for seed in range(200):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    numbers, returns = dict(map(str.split, printed.splitlines())), np.array(env.return_queue)
    wanted = {
        "mean": returns.mean(),
        "std": returns.std(ddof=1),
        "max": returns.max(),
        "count": 200,
    }
    for name, value in wanted.items():
        assert float(numbers[f"episode/return/{name}"]) == pytest.approx(value)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_rollouts_runs_from_an_installed_package(source, tmp_path):
    """Installs offline, with the build back end and the dependencies that are already here."""
    need_installed("hatchling")
    project, pip = tmp_path / "project", (sys.executable, "-m", "pip")
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    shutil.copytree(
        ROOT / "rlmetrics", project / "rlmetrics", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            run(*git, *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", tmp_path / "site", requirement)
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    where = run(sys.executable, "-c", "import rlmetrics; print(rlmetrics.__file__)", **outside)
    assert where.startswith(str(tmp_path / "site"))
    assert (tmp_path / "site/rlmetrics/py.typed").exists()
    script = shutil.copy(EXAMPLES / "rollouts.py", tmp_path)
    assert run(sys.executable, script, **outside) == run(*python("rollouts.py"))


@pytest.fixture(scope="module")
def ars_alone(tmp_path_factory):
    """The folder that one worker leaves."""
    folder = tmp_path_factory.mktemp("ars")
    run(*python("ars.py", "--workers", 1, "--steps", 30_000, "--folder", folder))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["threads", distributed("mpi4py"), distributed("ray")])
def test_ars_learns_the_same_on_every_engine(engine, ars_alone, tmp_path):
    if engine != "threads":
        need_installed(engine)
    launch = mpiexec(3, EXAMPLES / "ars.py") if engine == "mpi4py" else python("ars.py")
    if engine == "ray":
        launch = (*launch, "--ray")
    shutil.copy(ars_alone / "progress.csv", tmp_path)  # So this is the folder's second run.
    alone = read_csv(tmp_path / "progress.csv")
    printed = run(*launch, "--steps", 30_000, "--folder", tmp_path)
    rows = read_csv(tmp_path / "progress.csv")
    steps, scores = column(rows, "step"), column(rows, "eval/return/mean")
    assert printed.count(" of 30,000") == len(rows)
    assert column(rows, "time/steps_per_second")[0] > 0
    assert steps[-2] < 30_000 <= steps[-1]
    # CartPole pays 1 for each step, and an iteration trains on 20 episodes.
    np.testing.assert_allclose(steps, np.cumsum(20 * column(rows, "train/return/mean")))
    assert scores[0] < 30 < 100 < scores[len(rows) // 2] < 300 < 400 < scores[-1]
    np.testing.assert_allclose(scores, column(alone, "eval/return/mean"))
    for name in ("steps", "return/mean", "return/std", "return/min", "return/max"):
        np.testing.assert_allclose(column(rows, f"train/{name}"), column(alone, f"train/{name}"))


def test_ars_is_safe_from_ties_nan_and_equal_returns():
    ars = importlib.import_module("docs.examples.ars")
    assert ars.best_directions([1, 1, 1, NAN], 2).tolist() == [0, 1]
    assert ars.best_directions([NAN, -np.inf, 2], 3).tolist() == [2, 1]
    for returns in ([(5, 5)] * 10, [(NAN, 1)] * 10):
        assert ars.improvement(returns, 0).tolist() == [0] * 4


def test_ars_keeps_evaluation_out_of_the_filter():
    worker = importlib.import_module("docs.examples.ars").Worker(0, 1)
    worker.iterate(np.zeros(4), 0)
    assert worker.filter.moments.count[0] == worker.metrics.reduce()["train"]["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, distributed(2)])
def test_ppo_learns_saves_and_resumes(ranks, tmp_path):
    need_installed("torch")

    def train(steps, keep):
        launch = torchrun(2, EXAMPLES / "ppo.py") if ranks == 2 else python("ppo.py")
        run(*launch, "--steps", steps, "--save-every", 4096, "--keep", keep, "--folder", tmp_path)
        saved = sorted(int(path.stem[6:]) for path in tmp_path.glob("*.pt"))
        return read_csv(tmp_path / "progress.csv"), saved

    first, saved = train(8192, "all")
    assert saved == [4096, 8192]
    assert train(10_240, "none")[1] == saved
    rows, saved = train(20_480, "last")
    assert saved == [20_480]
    assert rows[: len(first)] == first
    assert (tmp_path / "progress.csv.dropped").exists()
    steps = list(range(1024 * ranks, 20_481, 1024 * ranks))
    assert column(rows, "step").tolist() == column(rows, "interactions").tolist() == steps
    recent, counts = column(rows, "recent/return"), column(rows, "new/return/count")
    assert recent[-1] > 3 * recent[0]
    assert counts[0] <= 100
    assert recent[0] == pytest.approx(column(rows, "new/return/mean")[0])
    for name in (
        "recent/length",
        "new/return/std",
        "time/steps_per_second",
        "memory/cpu_peak_bytes",
    ):
        assert column(rows, name)[0] > 0


@pytest.mark.distributed
def test_ppo_saves_and_leaves_when_one_rank_is_pre_empted(tmp_path):
    need_installed("torch")
    (tmp_path / "progress.csv").write_text("step\n2048\n")  # As if killed before its first save.
    command = python("ppo.py", "--steps", 10**9, "--save-every", 10**9, "--folder", tmp_path)
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        started(*command, env={**group, "RANK": "0"}) as first,
        started(*command, env={**group, "RANK": "1"}) as second,
    ):
        assert first.stdout.readline().startswith("step 2,048")
        second.terminate()
        for process in (first, second):
            _, err = process.communicate(timeout=60)
            assert process.returncode == 0, err
    steps = column(read_csv(tmp_path / "progress.csv"), "step").tolist()
    (saved,) = (int(path.stem[6:]) for path in tmp_path.glob("*.pt"))
    assert steps == list(range(2048, saved + 1, 2048))


def test_ppo_needs_at_most_25_lines_of_glue():
    ours = r"\b(rlm|metrics|episodes|logger|checkpoints|should_save|RULES|KEEP|states?|latest)\b"
    lines = (EXAMPLES / "ppo.py").read_text().splitlines()
    assert len([line for line in lines if re.search(ours, line)]) <= 25


@pytest.mark.slow
def test_towers():
    need_installed("torch")
    printed = run(*python("towers.py"))
    losses = list(map(float, re.findall(r"loss +(\S+)", printed)))
    assert losses[-1] < losses[0] / 100
    assert printed.count("array (160,)") == len(losses)
    lowest_priority = float(re.findall(r"priority .* min (\S+),", printed)[-1])
    assert lowest_priority == pytest.approx(0.05**0.6, abs=1e-3)
    assert float(printed.split()[-1]) < 0.01


@pytest.mark.slow
def test_reward_terms(tmp_path):
    for _ in range(2):
        printed = run(*python("reward_terms.py", "--folder", tmp_path))
    rows = read_csv(tmp_path / "episodes.csv")
    infos = read_jsonl(tmp_path / "info.jsonl")
    terms = [column(rows, f"terms/{name}") for name in ("alive", "cost/tilt", "cost/drift")]
    np.testing.assert_allclose(sum(terms), column(rows, "return"))
    assert terms[0].tolist() == column(rows, "length").tolist()
    assert len(infos) == len(rows) > 100
    assert {tuple(info) for info in infos} == {("step", "env", "position", "fell")}
    returns = column(rows, "return")[column(rows, "step") <= 2001]
    assert f"{returns.mean():.4g} ± {returns.std(ddof=1):.4g}" in printed
    assert (np.diff(column(rows, "step")) >= 0).all()
    assert len(re.findall(r"steps_per_second +[1-9]", printed)) == 3
    assert re.findall(r"callback at step (\d+)", printed) == ["2502", "5001"]


def costs_by_iteration():
    """Play the example's three workers again, and have each env keep its own account."""
    costs = [[], [], []]
    ended = []

    class Account(gym.Wrapper):
        cost = 0

        def step(self, action):
            observation, _, terminated, truncated, _ = outcome = super().step(action)
            self.cost += abs(observation[2]) > 0.1
            if terminated or truncated:
                ended.append(self.cost)
                self.cost = 0
            return outcome

    for rank, count in enumerate([2, 5, 8]):
        envs = gym.make_vec("CartPole-v1", count, "sync", wrappers=[Account])
        envs.reset(seed=1000 * rank)
        envs.action_space.seed(rank)
        for of_iteration in costs:
            for _ in range(200):
                envs.step(envs.action_space.sample())
            of_iteration.extend(ended)
            ended.clear()
    return costs


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["threads", distributed("mpi4py")])
def test_time_and_cost(engine, tmp_path):
    launch = python("time_and_cost.py")
    if engine == "mpi4py":
        need_installed(engine)
        launch = mpiexec(3, EXAMPLES / "time_and_cost.py")
    for _ in range(2):
        run(*launch, "--folder", tmp_path)
    rows = read_csv(tmp_path / "progress.csv")
    assert column(rows, "step").tolist() == [3000, 6000, 9000]
    assert column(rows, "time/steps_per_second")[0] > 0
    costs = costs_by_iteration()
    assert column(rows, "episode/info/cost/mean") == pytest.approx(list(map(np.mean, costs)))
    assert column(rows, "episode/info/cost/max").tolist() == list(map(max, costs))

    # A worker's phases lie within its interval, and no two workers take just as long.
    phases = [column(rows, f"seconds/{phase}/mean") for phase in ("act", "env", "wait")]
    assert (sum(phases) < column(rows, "time/interval")).all()
    assert (phases[1] < column(rows, "seconds/env/slowest")).all()


@pytest.mark.distributed
def test_rpc_latency():
    need_installed("torch")
    printed = run(*python("rpc_latency.py", "--steps", 100))
    runs = re.findall(r"batched/\n((?: {4}.*\n)+)", printed)
    for text, batch_size in zip(runs, (1, 3), strict=True):
        row = {
            name: float(value.replace(",", "")) for name, value in map(str.split, text.splitlines())
        }
        assert (row["actions"], row["batch_size"]) == (300, batch_size)
        assert 0 < row["round_trip_seconds/p50"] <= row["round_trip_seconds/p99"]
        # Half of an observer's 100 calls took the median or longer, and the run held them all.
        assert 0 < row["actions_per_second"] < 300 / (50 * row["round_trip_seconds/p50"]) * 1.01


@pytest.mark.distributed
def test_ray_train():
    need_installed("ray")
    assert "pooled: {'loss': 2.0}" in run(*python("ray_train.py"), timeout=170)
