"""The pictures in the docs. For the learning curve: python -m tests.benchmarks.charts CSV PNG."""

import sys
import textwrap

import pandas
from matplotlib.figure import Figure

from tests.benchmarks.harness import times

BLUE, ORANGE = "#2563a8", "#c8651b"


def draw_ratios(outcomes, path):
    figure = Figure(figsize=(10, 0.36 * len(outcomes) + 1), layout="constrained")
    axes = figure.subplots()
    labels = [f"{textwrap.shorten(o.race.work, 70)}\nbeside {o.race.peer}" for o in outcomes]
    ratios = [outcome.ratio for outcome in outcomes]
    colours = [BLUE if ratio >= 1 else ORANGE for ratio in ratios]
    bars = axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, list(map(times, ratios)), padding=3, fontsize=9)
    axes.set_yticks(range(len(labels)), [label.replace("`", "") for label in labels], fontsize=8)
    axes.set(xscale="log", xlim=(min(ratios) / 2, 2 * max(ratios)), ylim=(len(ratios) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The peer's time divided by that of rlmetrics")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def draw_learning_curve(log, path):
    rows, figure = pandas.read_csv(log), Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for prefix, label, colour in (
        ("eval", "evaluation", ORANGE),
        ("train", "search, with noise", BLUE),
    ):
        mean, std = (rows[f"{prefix}/return/{part}"] for part in ("mean", "std"))
        axes.plot(rows["step"], mean, color=colour, label=label)
        axes.fill_between(
            rows["step"], mean - std, mean + std, color=colour, alpha=0.12, linewidth=0
        )
    axes.set(xlabel="Env steps", ylabel="Return, mean ± deviation", title="ARS on CartPole")
    axes.set(xlim=(0, None), ylim=(0, 520))  # An episode of CartPole pays 500 at most.
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw_learning_curve(*sys.argv[1:])
