"""Run rlmetrics beside its peers, and print the ratios: python -m tests.benchmarks [PART ...]."""

import argparse

from tests.benchmarks import charts, growth, logs, memory, processes, races
from tests.benchmarks.harness import figure, print_header, print_row, run_race, times

OTHERS = {
    "processes": processes.main,
    "growth": growth.main,
    "logs": logs.main,
    "memory": memory.main,
}


def main():
    parts = [*races.GROUPS, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=15, help="how often each race is timed")
    parser.add_argument("--chart", metavar="PNG", help="draw the ratios of the races")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    outcomes = []
    for part in args.parts or parts[:-1]:  # Tracing memory is slow, so that part must be named.
        if part in OTHERS:
            OTHERS[part]()
            continue
        print_header(part, "Work", "Beside", "rlmetrics, ms", "Peer, ms", "Ratio", "Floor / aim")
        for race in races.GROUPS[part]():
            outcomes.append(outcome := run_race(race, args.rounds))
            milliseconds = figure(1000 * outcome.ours), figure(1000 * outcome.theirs)
            print_row(race.work, race.peer, *milliseconds, times(outcome.ratio), race.target)
    if args.chart and outcomes:
        charts.draw_ratios(outcomes, args.chart)


if __name__ == "__main__":
    main()
