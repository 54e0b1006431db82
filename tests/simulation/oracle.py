"""Says by brute force what fits, from stored records alone and without the scheduler's searches."""

import math

from gcs.core.placement import Slot
from gcs_common.model.labels import POOL
from gcs_common.model.quantities import parse_resources
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1.group_pb2 import PlacementGroupTableData as Record
from tests.core.placement.helpers import brute_force


class Oracle:
    """Judges a cluster that has been free of faults for longer than every timer."""

    def __init__(self, records, nodes):
        self._records = list(records)
        self._nodes = {
            node.node_id: (parse_resources(node.resources_total, ""), dict(node.labels))
            for node in nodes
        }
        self._drained = {node.node_id for node in nodes if node.HasField("drain_deadline")}
        self._closed = self._drained | {node.node_id for node in nodes if node.cordoned}

    def check(self, has_quotas=False):
        """It cannot tell who should wait for quota."""
        for record in self._records:
            assert record.state != Record.PREPARED, f"{record.name} is never confirmed"
            assert not record.HasField("notice") and not record.HasField("planned_move")
            assert self._drained.isdisjoint(bundle.node_id for bundle in record.bundles)
            if record.pause_requested:
                assert record.state == Record.PAUSED
            elif not has_quotas:
                self._check_is_served(record)

    def _check_is_served(self, record):
        options, slots = parse_requirements(record).options, _slots(record)
        others = [other for other in self._records if other is not record]
        # The simulation of long jobs checks who may use reserved nodes.
        reserved = {
            bundle.node_id
            for other in others
            if _order(other) < _order(record, upgrade=record.state == Record.CREATED)
            for bundle in other.reservation.bundles
        }
        if record.state == Record.CREATED:
            better = options[: record.active_option_index] if record.policy.upgrade else ()
            fits = any(self.fits(option, others, avoid=reserved) for option in better)
            assert not fits, f"{record.name} can upgrade"
            return
        attempts = [(option, None) for option in options]
        if slots:
            moving = attempts if record.policy.repair_timeout < math.inf else []
            attempts = [(options[record.active_option_index], slots), *moving]
        else:
            feasible = any(self.fits(option, [], closed_too=True) for option in options)
            assert record.infeasible != feasible, f"{record.name} has the wrong `infeasible`"
        for may_leave in (_is_evictable, _is_overdue_too):
            staying = [other for other in others if not may_leave(other, record)]
            fits = any(
                self.fits(option, staying, kept, avoid=reserved) for option, kept in attempts
            )
            assert not fits, f"{record.name} fits, and is not placed"

    def fits(self, option, others, slots=None, closed_too=False, avoid=frozenset()):
        slots = slots or [None] * len(option.bundles)
        held = [pair for other in others for pair in _held(other)]
        pools = {id_: labels.get(POOL) for id_, (_, labels) in self._nodes.items()}
        usable = [id_ for id_ in pools if closed_too or id_ not in self._closed | avoid]
        return any(
            brute_force(self._nodes, option, slots, held, [n for n in usable if pools[n] == pool])
            for pool in {pools[slot.node_id] for slot in slots if slot} or set(pools.values())
        )


def _order(record, upgrade=False):
    return -record.policy.priority, upgrade, record.sequence


def _is_evictable(other, record):
    return other.policy.preemptible and other.policy.priority < record.policy.priority


def _is_overdue_too(other, record):
    return _order(record) < _order(other) and all(
        None in _slots(r) and r.policy.repair_timeout < math.inf for r in (record, other)
    )


def _slots(record):
    return [
        Slot(bundle.node_id, tuple(grant.devices)) if bundle.node_id else None
        for bundle, grant in zip(record.bundles, record.grants, strict=True)
    ]


def _held(record):
    bundles = parse_requirements(record).options[record.active_option_index].bundles
    return [(bundle, slot) for bundle, slot in zip(bundles, _slots(record), strict=False) if slot]
