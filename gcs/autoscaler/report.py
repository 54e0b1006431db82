"""A plan, as the daemon and people are told it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gcs.autoscaler.config import AnyConfig
from gcs.autoscaler.fleet import Census
from gcs.autoscaler.planning.estimator import is_made_up
from gcs.autoscaler.planning.offer import Offer
from gcs.autoscaler.planning.planner import Plan
from gcs_common.model import limits
from gcs_protos.v1.autoscaler_report_pb2 import AutoscalerReport, OptionReport
from gcs_protos.v1.autoscaler_service_pb2 import PollClusterResponse

_PHRASES = {
    OptionReport.LAUNCHING: "gets",
    OptionReport.REPLACING: "is repaired with",
    OptionReport.BLOCKED: "must wait:",
    OptionReport.UNOBTAINABLE: "cannot be had:",
}


def to_report(
    config: AnyConfig, census: Census, offers: Mapping[str, Offer], plan: Plan
) -> AutoscalerReport:
    """What is being launched and cannot be had, for the first gangs in the queue."""
    report = AutoscalerReport(name=config.name, options=to_options(plan, offers.values()))
    total = census.counts()
    running = Counter(instance.node_type for instance, _ in census.running.values())
    for name, kind in config.node_types.items():
        report.node_types.add(
            name=name,
            running=running[name],
            booting=total[name] - running[name],
            min=kind.min,
            max=kind.max,
            price=kind.price,
            shortage=_line(offers[name].shortage),
        )
    return report


def to_options(plan: Plan, offers: Iterable[Offer]) -> list[OptionReport]:
    """A plan's findings. A placement is given once all of its nodes have been launched."""
    booting = {instance_id for offer in offers for instance_id in offer.booting}
    options, room = [], limits.INTENDED_BUNDLES
    for group_id, index, status, detail, slots in plan.findings[: limits.REPORTED_OPTIONS]:
        option = OptionReport(
            placement_group_ids=[group_id], option_index=index, status=status, detail=_line(detail)
        )
        if len(slots) <= room and not any(is_made_up(slot.node_id) for slot in slots):
            room -= len(slots)
            for node_id, devices in slots:
                if node_id in booting:
                    option.intended.add(instance_id=node_id, devices=devices)
                else:
                    option.intended.add(node_id=node_id, devices=devices)
        options.append(option)
    return options


def to_lines(view: PollClusterResponse, plan: Plan, surplus: Counter[str]) -> Iterator[str]:
    """A plan as sentences. `surplus` counts by type the instances that would be terminated."""
    names = {r.placement_group_id: r.name for r in view.requests}
    for group_id, index, status, detail, _ in plan.findings:
        yield f"{names[group_id] or group_id}: option {index} {_PHRASES[status]} {detail}"
    for offer, count in plan.launches.items():
        yield f"Launch {count} x {offer.name}: {count * offer.price:,.2f} an hour"
    for name, count in surplus.items():
        yield f"Terminate {count} x {name}"
    total = plan.launches.total()
    nodes = f"{total:,} node{'s' * (total != 1)}"
    yield f"In all, {nodes} to launch for {plan.price:,.2f} an hour."


def _line(text: str) -> str:
    """Make a provider's words short and plain enough for a report."""
    plain = "".join(mark if mark.isprintable() else " " for mark in text)
    return plain.encode()[: limits.NAME_BYTES].decode(errors="ignore")
