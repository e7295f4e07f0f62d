import pytest

import rlmetrics as rlm


@pytest.mark.parametrize(
    ("pattern", "fits", "misses"),
    [
        ("loss", ["loss", "train/policy/loss"], ["Loss", "vf_loss", "loss_x/y"]),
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
        ({"a": rlm.Mean}, TypeError, r"Mean\(\)"),
        ({"a": "mean"}, TypeError, "rule for 'a'"),
        ({3: rlm.Mean()}, TypeError, "pattern"),
        ({"episode/": rlm.Mean()}, ValueError, r"'episode/\*\*'"),
        ({"": rlm.Mean()}, ValueError, "pattern"),
        ({"[z-a]": rlm.Mean()}, ValueError, "glob"),
        ([rlm.Mean()], TypeError, "rules"),
    ],
)
def test_bad_rules(rules, error, words):
    with pytest.raises(error, match=words):
        rlm.Metrics(rules)


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        (8, ["MaxEpRet", "Returns Max", "Max_Q", "QMax", "ep-ret.MAX", "a/max q", "min_q_max"]),
        (2, ["MinEpRet", "returns-min", "max_of_min", "MIN"]),
        (5, ["minibatch", "Maximize", "hit_max_tokens", "softmax", "max/q", "MAXQ", "", "_"]),
    ],
)
def test_a_key_takes_the_extreme_that_its_first_or_last_word_names(wanted, names):
    towers = [dict.fromkeys(names, 2), dict.fromkeys(names, 8)]
    assert rlm.reduce_towers(towers) == dict.fromkeys(names, wanted)


SUM = rlm.Sum()
MAX = rlm.Max()
MIN = rlm.Min()


@pytest.mark.parametrize(
    ("rules", "wanted"),
    [
        ({"perf": SUM}, [4, 4, 4]),
        ({"/run/perf": SUM}, [4, 4, 4]),
        ({"/perf": SUM}, [2, 2, 2]),
        ({"perf": {"tokens": SUM}}, [4, 2, 2]),
        ({"perf": {"gpu": SUM}}, [2, 4, 4]),
        ({"perf": {"tokens": MAX, "gpu": {"load": SUM}}}, [3, 2, 4]),
        ({"perf": {"gpu": SUM, "*": MIN}}, [1, 4, 4]),
        ({"perf": SUM, "tokens": MAX}, [3, 3, 4]),
        ({"perf": SUM, "perf/gpu": MAX}, [4, 3, 3]),
        ({"perf/gpu": SUM, "**": MIN}, [1, 4, 4]),
        ({"per?": SUM}, [2, 2, 2]),
    ],
    ids=str,
)
def test_a_rule_for_a_branch_covers_the_leaves_that_no_other_rule_names(rules, wanted):
    def nested(x):
        return {"run": {"perf": {"tokens": x, "gpu": {"tokens": x, "load": x}}}}

    for form in (dict, rlm.flatten_tree):
        result = rlm.reduce_towers([form(nested(1)), form(nested(3))], rules=rules)
        assert list(rlm.flatten_tree(result).values()) == wanted


def test_one_dict_is_views_for_a_leaf_and_rules_for_a_branch():
    tower = {"a": {"x": [1, 3]}, "b": {"x": {"top": [1, 3], "other": [1, 3]}}}
    result = rlm.reduce_towers([tower], rules={"x": {"top": MAX}})
    assert result == {"a": {"x": {"top": 3}}, "b": {"x": {"top": 3, "other": 2}}}


@pytest.mark.parametrize("rules", [{"*": {"a": {"b": SUM}}}, {"e": {"*": {"a": {"b": SUM}}}}])
def test_nested_rules_below_a_wildcard_are_refused(rules):
    with pytest.raises(TypeError, match=r"'a'.*reducer"):
        rlm.Metrics(rules)
