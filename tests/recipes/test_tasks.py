import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.recipes.page import recipe
from tests.support import NAN, need


def test_explained_variance_is_pooled_over_unlike_ranks():
    returns = np.array([[-1.0, 1.0], [4.15, 6.15]])
    values = returns - [-(0.84**0.5), 0.84**0.5]
    errors, written = returns - values, []
    assert np.mean(1 - errors.var(1) / returns.var(1)) == pytest.approx(0.16)

    def rank(comm):
        given = {"returns": returns[comm.rank], "values": values[comm.rank], "comm": comm}
        sinks = [lambda row, step: written.append(row)]
        logger = recipe("Explained variance", sinks=sinks, **given)["logger"]
        return logger.log(1)["explained_variance"], "explained_variance" in logger.log(2)

    pooled = 1 - errors.var() / returns.var()
    assert round(pooled, 2) == 0.89
    assert run_ranks(rank, 2) == [(pytest.approx(pooled), False)] * 2
    assert written[0]["explained_variance"] == pytest.approx(pooled)


def test_all_ranks_stop_after_the_same_epoch():
    # Alone, rank 0 would stop after the first epoch, and rank 1 never.
    kls = [[0.03, 0.04, 0.08, 0.5], [0.0, 0.0, 0.01, 0.01]]

    def rank(comm):
        metrics, left = rlm.Metrics(comm=comm), list(kls[comm.rank])
        given = {"minibatches": [range(1 + comm.rank)], "update": lambda _: left.pop(0)}
        given |= {"epochs": 4, "target_kl": 0.015, "step": 1, "logger": rlm.Logger(metrics, [])}
        return recipe("Stopping early on KL", metrics=metrics, **given)["row"]["kl"], len(left)

    assert run_ranks(rank, 2) == [(pytest.approx((0.15 + 2 * 0.01) / 9), 1)] * 2


def test_the_best_checkpoint_outlives_a_resume_from_an_earlier_step(tmp_path):
    torch = need("torch")
    policy = torch.nn.Linear(1, 1)

    def train(scores):
        names = recipe("The best checkpoint", policy=policy, comm=None)
        for step, score in scores.items():
            torch.nn.init.constant_(policy.bias, score)
            names["keep_if_best"](score, step)
        (path,) = (tmp_path / "run").glob("*.pt")
        saved = torch.load(path)
        return saved["step"], saved["score"], saved["policy"]["bias"].item()

    assert train({1: NAN, 2: -3.0, 3: 5.0, 4: 1.0}) == (3, 5, 5)
    assert train({2: 4.0, 3: 2.0, 4: 4.5}) == (3, 5, 5)
    assert train({2: 6.0, 3: 5.5}) == (2, 6, 6)


@pytest.mark.slow
def test_scaled_rewards_equal_those_of_vec_normalize():
    make_vec_env = need("stable_baselines3.common.env_util").make_vec_env
    wrapper = need("stable_baselines3.common.vec_env").VecNormalize
    envs = make_vec_env("Pendulum-v1", 4, seed=0, env_kwargs={"max_episode_steps": 30})
    envs = wrapper(envs, norm_obs=False, gamma=0.9)
    envs.ret_rms.count = 0  # Without its made-up first sample.
    given = {"num_envs": 4, "gamma": 0.9, "comm": None}
    scale = recipe("Scaling rewards", **given)["scale"]
    envs.reset()
    for actions in np.random.default_rng(0).uniform(-2, 2, (100, 4, 1)):
        _, wanted, dones, _ = envs.step(actions)
        np.testing.assert_allclose(scale(envs.get_original_reward(), dones), wanted, rtol=1e-6)


@pytest.mark.slow
def test_an_exported_policy_acts_as_the_trained_one():
    torch = need("torch")
    random, normalizer, policy = np.random.default_rng(0), rlm.Normalizer(4), torch.nn.Linear(4, 2)
    seen, fresh = random.normal([1e5, 0, 3, 0], [0.1, 9, 0, 1], (2, 50, 4)).astype(np.float32)
    seen[:, 3], fresh[0] = NAN, 500
    normalizer.update(seen)
    given = {"normalizer": normalizer, "policy": policy, "example": torch.zeros(50, 4)}
    whole = recipe("Exporting a policy with its filter", **given)["whole"]
    exported = torch.export.load("policy.pt2").module()
    assert torch.equal(exported(torch.tensor(fresh)), policy(torch.tensor(normalizer(fresh))))

    for_mps = torch.export.export(whole.float(), (given["example"],)).module()
    assert {buffer.dtype for buffer in for_mps.buffers()} == {torch.float32}
    inputs = torch.tensor(fresh)
    torch.testing.assert_close(for_mps(inputs), exported(inputs), atol=0.05, rtol=0)


def test_eps_calms_a_feature_that_was_constant():
    assert recipe("Choosing `eps`")["scaled"] == pytest.approx([0.1])


@pytest.mark.slow
def test_training_and_evaluation_in_one_file_are_both_unbroken_curves(tmp_path):
    need("pandas")
    need("matplotlib").use("agg")
    metrics = rlm.Metrics()
    with rlm.Logger(metrics, [rlm.CSV("run/progress.csv")]) as logger:
        for step in (10, 20, 30, 40):
            metrics.add({"episode": {"return": 2 * step}})
            logger.log(step)
        for step in (10, 35):
            logger.write({"eval": {"episode": {"return": 3 * step}}, "phase": "late"}, step)
    axes = recipe("Plotting")["axes"]
    need("matplotlib.pyplot").close(axes.figure)
    training, evaluation = (line.get_xydata().tolist() for line in axes.lines)
    assert training == [[10, 20], [20, 40], [30, 60], [40, 80]]
    assert evaluation == [[10, 30], [35, 105]]
    assert (tmp_path / "return.png").read_bytes().startswith(b"\x89PNG")
