"""How work divides a bundle. Submitter and agent both reckon with this."""

from collections.abc import Mapping

from gcs_common.model.quantities import CPU, GPU, UNIT, Resources

_MOST_TASKS = 128


def taken(asked: Resources, bundle: Resources) -> Resources:
    """What a task takes: what it asked for, or else one CPU, or the whole of a smaller bundle."""
    return asked or (((CPU, UNIT),) if dict(bundle).get(CPU, 0) >= UNIT else bundle)


def most_tasks(bundle: Resources) -> int:
    """A bound on the tasks that run at once in a bundle, however little each takes."""
    return max(_MOST_TASKS, dict(bundle).get(CPU, 0) // UNIT)


def slots(needs: Resources, bundle: Resources) -> int:
    """How many such tasks a bundle holds at once."""
    held = dict(bundle)

    def times(name: str, units: int) -> int:
        have = held.get(name, 0)
        return (
            have // UNIT * (UNIT // units) if name == GPU and units < UNIT < have else have // units
        )

    return min(most_tasks(bundle), *(times(name, units) for name, units in needs))


def ranks(bundle: Resources, per_gpu: bool) -> int:
    """How many ranks of a gang run in a bundle. A fraction of a GPU counts as one."""
    return -(-dict(bundle).get(GPU, 0) // UNIT) if per_gpu else 1


def tightness(free: Mapping[str, int]) -> tuple[int, ...]:
    """Orders bundles from the least free to the most, with GPUs as the dearest resource."""
    return free.get(GPU, 0), free.get(CPU, 0), sum(free.values())
