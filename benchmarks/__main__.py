"""Runs benchmark suites, and prints their rows as a Markdown table."""

import argparse
import importlib

from benchmarks.harness import Form

SUITES = [
    "autoscaling",
    "groups",
    "tasks",
    "on_ray",
    "cli",
    "submission",
    "queueing",
    "processes",
    "scale",
    "eviction",
    "teams",
    "contention",
    "recovery",
    "machines",
    "explain",
    "dashboard",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--form", type=Form, choices=list(Form), default=Form.QUICK)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite named {', '.join(sorted(unknown))}")
    print("| Work | gcs-placement | Peer | Ratio (range) | Target |\n|---|---|---|---|---|")
    for name in arguments.suites or SUITES:
        for row in importlib.import_module(f"benchmarks.{name}").measure(arguments.form):
            print(f"| {' | '.join(row.cells())} |", flush=True)


if __name__ == "__main__":
    main()
