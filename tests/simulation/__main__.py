"""Runs the daemon, its agents and its clients under faults in virtual time, seed after seed."""

import argparse
import itertools
import random

from tests.simulation.backlog import Backlog
from tests.simulation.cuts import CutSimulation
from tests.simulation.jobs import JobSimulation
from tests.simulation.quotas import QuotaSimulation
from tests.simulation.simulation import Simulation
from tests.simulation.streams import owed_gang_waits
from tests.simulation.teams import Lab


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--verbose", action="store_true", help="print every event")
    parser.add_argument("--backlog", type=int, metavar="SEEDS", help="simulate long jobs instead")
    parser.add_argument("--teams", type=int, metavar="SEEDS", help="simulate quotas instead")
    parser.add_argument("--jobs", action="store_true", help="run jobs, in place of bare groups")
    parser.add_argument("--cuts", type=int, metavar="SEEDS", help="cut the network instead")
    given = parser.parse_args()
    print(f"from seed {given.seed}", flush=True)
    if seeds := given.backlog or given.teams:
        for seed in range(given.seed, given.seed + seeds):
            print(f"seed {seed}", flush=True)
            if given.backlog:
                Backlog(seed).run(hours=24)
            else:
                Lab(seed).run()
                owed_gang_waits(seed)
        print(f"no fault in {seeds} seeds")
        return

    if given.cuts:
        margins = []
        for seed in range(given.seed, given.seed + given.cuts):
            margins += CutSimulation(seed, given.verbose).run().margins
        print(f"no fault in {given.cuts} cuts")
        if margins:
            print(f"replacements started at least {min(margins):.1f} s after a freeze")
        return

    events = 0
    for runs, seed in enumerate(itertools.count(given.seed), 1):
        try:
            kind = JobSimulation if given.jobs else Simulation if seed % 3 else QuotaSimulation
            simulation = kind(seed, given.verbose).run()
        except Exception as error:
            flags = f"--seed {seed} --events 1 --verbose{' --jobs' * given.jobs}"
            error.add_note(f"To replay: make simulate ARGS='{flags}'")
            raise
        events += simulation.events
        if events >= given.events:
            digest = simulation.trace.hexdigest()[:16]
            print(f"no fault in {events:,} events of {runs:,} seeds; the last trace is {digest}")
            return


if __name__ == "__main__":
    main()
