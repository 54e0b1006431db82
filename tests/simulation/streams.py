"""One seed in which a gang within its team's guarantee meets endless streams of short jobs.

Each stream replaces a job as it ends, so the cluster never drains by itself.
"""

from random import Random

from gcs_common.model.labels import ACCELERATOR_TYPE
from tests.core.world import World, gpu, option

_GPUS, _TICK = 4, 600
_LONGEST = 4
"""The ticks for which a job runs at most."""
_PATIENCE = 6 * _LONGEST


def owed_gang_waits(seed):
    """The ticks until the gang is placed."""
    random, world = Random(seed), World()
    pick, nodes = random.choice, random.randint(2, 4)
    world.add_nodes([f"n{n}" for n in range(nodes)], {ACCELERATOR_TYPE: "H100"}, GPU=_GPUS)
    key, size = pick(["GPU", "GPU:H100"]), random.randint(1, nodes - 1)
    rest = (nodes - size) * _GPUS
    own = pick([0, 0, 2])
    world.set_quota("a", guarantee={key: size * _GPUS + own})
    world.set_quota("b", guarantee={key: rest - own}, weight=pick([1, 100]))
    counts = {"a": own, "b": rest - own + pick([0, 0, 2]), "c": pick([0, 1, 1]) * size * _GPUS}
    firm = pick(["", "", "a", "b", "c"])
    streams = [
        {
            "namespace": team,
            "preemptible": team != firm,
            "priority": pick([-1, 0] if team == "a" else [0, 5]),
            "working": pick([False, True]),
            "grace_period": 30,
        }
        for team, count in counts.items()
        for _ in range(count)
    ]
    jobs, left, gang = [None] * len(streams), [0] * len(streams), None
    for tick in range(-_LONGEST, _PATIENCE):
        for n in random.sample(range(len(streams)), len(streams)):
            left[n] -= bool(jobs[n] and jobs[n].nodes)
            if not left[n]:
                if jobs[n]:
                    world.remove(jobs[n])
                jobs[n] = world.create(gpu(1), **streams[n])
                left[n] = random.randint(2, _LONGEST)
        if tick == 0:
            wanted = option(gpu(*[_GPUS] * size))
            gang = world.create(wanted, namespace="a", preemptible=pick([False, True]))
        world.wait(_TICK)
        if gang and gang.state == "CREATED":
            return tick
    raise AssertionError("the gang starves")
