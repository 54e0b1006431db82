"""Groups and their options in a few words each."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from gcs.cli import text
from gcs.cli.output import Colored
from gcs.listing.groups import trouble
from gcs_common.model.requirements import option_name
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from gcs_protos.v1.group_pb2 import Reservation
from gcs_protos.v1.spec_pb2 import PACK, BundleSpec, SchedulingOption, Strategy

_COLORS: Mapping[int, str] = {
    Record.CREATED: "green",
    Record.PENDING: "yellow",
    Record.PREPARED: "yellow",
    Record.PAUSED: "cyan",
}


def title(record: Record) -> str:
    """A group's name, or else the start of its id."""
    return record.name or text.short(record.placement_group_id)


def state(record: Record) -> Colored:
    """A group's state."""
    color = "red" if trouble(record) else _COLORS.get(record.state)
    return Colored(Record.State.Name(record.state), color)


def bundles(specs: Sequence[BundleSpec], selectors: bool = True) -> str:
    """Bundles much as `--bundle` takes them: `4xGPU=2 on zone=a + 1xCPU=1`."""
    runs = []
    for bundle, alike in groupby(specs):
        selector = text.pairs(bundle.label_selector) if selectors else ""
        run = f"{sum(1 for _ in alike)}x{text.amounts(bundle.resources)}"
        runs.append(f"{run} on {selector}" if selector else run)
    return " + ".join(runs[:3]) + (f" + {len(runs) - 3:,} more" if len(runs) > 3 else "")


def option(shape: SchedulingOption) -> str:
    """An option's bundles, with how they are laid out unless that is the default."""
    layout = [Strategy.Name(shape.strategy)] if shape.strategy != PACK else []
    layout += [f"{Strategy.Name(level.strategy)} by {level.label}" for level in shape.topology]
    return bundles(shape.bundles) + (f" ({', '.join(layout)})" if layout else "")


def reserved_nodes(reservation: Reservation) -> set[str]:
    """The ids of the nodes on which capacity is kept for a waiting group."""
    return {bundle.node_id for bundle in reservation.bundles}


def standing(record: Record) -> str:
    """What a group holds or waits for, as far as its record tells."""
    if record.state == Record.REMOVED:
        return record.removal_cause
    if record.state == Record.PAUSED:
        return "holds nothing until it is resumed"
    if not record.bundles:
        if record.HasField("planned_move"):
            return "waits for evicted groups to leave"
        if nodes := reserved_nodes(record.reservation):
            return f"waits for capacity, with a reservation on {text.count(len(nodes), 'node')}"
        if record.infeasible:
            return "no option fits the present nodes"
        return "waits for capacity or quota"
    index = record.active_option_index
    held = bundles(record.scheduling_strategy[index].bundles, selectors=False)
    facts = [f"{option_name(record, index)}: {held} on {text.count(len(record.endpoints), 'node')}"]
    if record.state == Record.RESCHEDULING:
        missing = sum(not bundle.node_id for bundle in record.bundles)
        facts.append(f"{text.count(missing, 'bundle')} lost")
    if record.HasField("notice"):
        facts.append(trouble(record))
    return "; ".join(facts)


def headline(record: Record) -> str:
    """A group in one line."""
    return f"{title(record)} is {state(record).text}: {standing(record)}"
