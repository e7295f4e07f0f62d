import pytest

import rlmetrics as rlm


@pytest.mark.parametrize(
    ("pattern", "fits", "misses"),
    [
        ("loss", ["loss", "train/policy/loss"], ["Loss", "vf_loss", "loss/x"]),
        ("policy/*", ["train/policy/loss"], ["policy/a/b", "my_policy/loss", "policy"]),
        ("episode/**", ["episode/r", "eval/episode/a/b"], ["episode", "episodes/r"]),
        ("a/**/z", ["a/z", "a/b/c/z"], ["a/bz"]),
        ("/loss", ["loss"], ["train/loss"]),
        ("q?_[a-c]", ["q1_b"], ["q1_d", "q/_b"]),
        ("[!x]y", ["ay"], ["xy", "a/y"]),
        ("a.b(c)+[", ["a.b(c)+["], ["axb(c)+["]),
    ],
)
def test_patterns(pattern, fits, misses):
    for name in fits + misses:
        result = rlm.reduce_towers([{name: 1}, {name: 3}], rules={pattern: rlm.Sum()})
        assert result[name] == (4 if name in fits else 2), name


def test_defaults_come_after_the_users_rules():
    names = ["min_a", "a_min", "min", "max_a", "a_max", "max", "minimum", "max_b", "max_c"]
    towers = [dict.fromkeys(names, 1), dict.fromkeys(names, 3)]
    result = rlm.reduce_towers(towers, rules={"max_b": rlm.Sum(), "*_[bc]": rlm.Min()})
    assert list(result.values()) == [1, 1, 1, 3, 3, 3, 2, 4, 1]


@pytest.mark.parametrize(
    ("rules", "error", "words"),
    [
        ({"a": rlm.Mean}, TypeError, r"Write Mean\(\)"),
        ({"a": "mean"}, TypeError, "rule for 'a'"),
        ({3: rlm.Mean()}, TypeError, "pattern"),
        ({"episode/": rlm.Mean()}, ValueError, r"Try 'episode/\*\*'"),
        ({"": rlm.Mean()}, ValueError, "pattern"),
        ({"[z-a]": rlm.Mean()}, ValueError, "glob"),
        ([rlm.Mean()], TypeError, "rules"),
    ],
)
def test_bad_rules(rules, error, words):
    with pytest.raises(error, match=words):
        rlm.Metrics(rules)
