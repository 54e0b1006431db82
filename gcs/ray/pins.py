"""Holds each of the daemon's placements as a native group that is pinned to the same nodes.

A library such as Ray Train insists on a group of its own. If that names a pin which runs nothing,
it is made the pin's group, until the library removes it.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import structlog
from ray.util.placement_group import PlacementGroup

from gcs.ray.native import Amounts, Native, Usage
from gcs_common.model.errors import FailedPrecondition
from gcs_common.model.labels import NODE_ID
from gcs_common.model.ray_names import native_name, parse_native_name
from gcs_protos.v1.node_pb2 import Holding, HoldingReport

log = structlog.get_logger()

_PIN_TIMEOUT = 4.0
"""Ray refuses nothing; it tries a group again each second. The daemon allows 10 s by default."""
_SLOW = 0.1
_QUIET = 0.5
"""For how long a node must report a group as unused, since its reports lag."""


@dataclass(eq=False)
class _Pin:
    """One epoch of a group. The daemon tells of it node by node."""

    name: str
    assignments: dict[str, Holding] = field(default_factory=dict)
    missing: int = 0
    group: PlacementGroup | None = None
    granted: bool = False
    unanswered: list[tuple[str, Future[None]]] = field(default_factory=list)
    vacating: dict[str, tuple[float, Future[None]]] = field(default_factory=dict)
    """For each node under notice, when it last ran the group's work."""

    def is_busy(self, survey: Mapping[str, Usage]) -> bool:
        usages = (survey[node_id] for node_id in self.assignments if node_id in survey)
        return any(self.group and self.group.id.hex() in usage.busy for usage in usages)

    def needs(self, node_id: str) -> Amounts:
        needs: Amounts = defaultdict(float)
        for bundle in self.assignments[node_id].bundles:
            for name, amount in bundle.resources.items():
                needs[name] += amount
        return needs


@dataclass
class PinProgress:
    """Where the pins stand."""

    group_ids: set[str]
    pinning: dict[str, Amounts]
    """What each node has been asked for, and has yet to report as reserved."""
    stuck: bool
    """Whether Ray is keeping a pin waiting."""


class Pins:
    """The `AssignmentHandler` of all Ray nodes. Its one thread keeps the daemon's order."""

    def __init__(self, native: Native, before_pin: Callable[[str], None]) -> None:
        self._native, self._before_pin = native, before_pin
        self._inherited = native.adopt()
        self.inheritance = [
            HoldingReport(node_id=node_id, placement_group_id=group_id, epoch=epoch)
            for name, adopted in self._inherited.items()
            for node_id in adopted.node_ids
            for group_id, epoch in [parse_native_name(name)]
        ]
        """What the nodes held when this process began."""
        self._pins: dict[str, _Pin] = {}
        self._asked_at: dict[_Pin, float] = {}
        """The pins that Ray has yet to grant, or whose nodes have yet to report them."""
        self._failure: BaseException | None = None
        self._thread = ThreadPoolExecutor(1, "gcs-pins")

    def hold(self, assignment: Holding) -> Future[None]:
        """Finish once Ray has granted the whole group."""
        answer: Future[None] = Future()
        self._later(self._hold, assignment, answer)
        return answer

    def vacate(self, assignment: Holding) -> Future[None]:
        """Finish once no task or actor of the group runs on the node."""
        answer: Future[None] = Future()
        self._later(self._vacate, assignment, answer)
        return answer

    def remove_orphans(self) -> None:
        """Remove the inherited groups that the daemon's opening list has not claimed."""
        self._later(self._remove_orphans)

    def reconcile(self, survey: Mapping[str, Usage]) -> PinProgress:
        """Answer what a survey settles. Raises if any earlier call to Ray has failed."""
        if self._failure is not None:
            raise self._failure
        return self._thread.submit(self._reconcile, survey).result()

    def close(self) -> None:
        """Stop, and leave every native group as it is."""
        self._thread.shutdown(cancel_futures=True)

    def _later(self, work: Callable[..., None], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self._failure = error

        self._thread.submit(attempt)

    def _hold(self, assignment: Holding, answer: Future[None]) -> None:
        group_id, node_id = assignment.placement_group_id, assignment.node_id
        pin, name = self._pins.get(group_id), native_name(group_id, assignment.epoch)
        if not assignment.bundles:
            if pin and node_id in pin.assignments:
                self._release(group_id)
            answer.set_result(None)
            return
        if pin is None or pin.name != name:
            self._release(group_id)
            pin = self._pins[group_id] = _Pin(name, missing=assignment.bundle_count)
        if node_id not in pin.assignments:
            pin.missing -= len(assignment.bundles)
        pin.assignments[node_id] = assignment
        pin.vacating.pop(node_id, None)
        pin.unanswered.append((node_id, answer))
        if pin.granted:
            self._confirm(pin)
        elif pin.group is None and not pin.missing:
            self._before_pin(group_id)
            self._pin(pin)

    def _pin(self, pin: _Pin) -> None:
        adopted = self._inherited.pop(pin.name, None)
        if adopted and adopted.granted:
            # Asking Ray again could time out, and a refusal could end the group's actors.
            pin.group = adopted.group
            self._confirm(pin)
            return
        held = {b.bundle_index: (b, h.node_id) for h in pin.assignments.values() for b in h.bundles}
        bundles = [held[index] for index in range(len(held))]
        try:
            pin.group = (
                adopted.group
                if adopted
                else self._native.create(
                    [bundle.resources for bundle, _ in bundles],
                    [{NODE_ID: node_id} for _, node_id in bundles],
                    name=pin.name,
                )
            )
        except ValueError as error:
            self._refuse(pin, set(pin.assignments), f"Ray refused the group: {error}")
            return

        def settled(ready: Future[Any]) -> None:
            if ready.exception() is None:
                self._later(self._confirm, pin)

        self._asked_at[pin] = time.monotonic()
        pin.group.ready().future().add_done_callback(settled)

    def _confirm(self, pin: _Pin) -> None:
        pin.granted = True
        while pin.unanswered:
            pin.unanswered.pop()[1].set_result(None)

    def _refuse(self, pin: _Pin, node_ids: set[str], cause: str) -> None:
        log.warning("a pin failed", group=pin.name, nodes=sorted(node_ids), cause=cause)
        for entry in [entry for entry in pin.unanswered if entry[0] in node_ids]:
            pin.unanswered.remove(entry)
            entry[1].set_exception(FailedPrecondition(cause))

    def _release(self, group_id: str) -> None:
        if (pin := self._pins.pop(group_id, None)) and pin.group:
            self._asked_at.pop(pin, None)
            self._native.remove(pin.group)

    def _vacate(self, assignment: Holding, answer: Future[None]) -> None:
        self._pins[assignment.placement_group_id].vacating[assignment.node_id] = (
            time.monotonic(),
            answer,
        )

    def _remove_orphans(self) -> None:
        while self._inherited:
            name, adopted = self._inherited.popitem()
            log.info("removing a native group that the daemon no longer has", group=name)
            self._native.remove(adopted.group)

    def _substitute(self, survey: Mapping[str, Usage]) -> None:
        idle = {p.name: p for p in self._pins.values() if p.granted and not p.is_busy(survey)}
        current = {pin.name for pin in self._pins.values()}
        for group, name in self._native.substitutes(survey, pending=bool(idle)).items():
            if name not in current:
                self._native.remove(group)
            elif (pin := idle.pop(name, None)) and pin.group:
                self._native.remove(pin.group)
                self._native.take_over(group)
                self._asked_at.pop(pin, None)
                pin.group = group
        for pin in idle.values():
            assert pin.group
            usage = survey.get(next(iter(pin.assignments)))
            unreported = usage and pin.group.id.hex() not in usage.reserved
            if unreported and pin not in self._asked_at and self._native.is_removed(pin.group):
                self._native.remove(pin.group)
                self._pin(pin)

    def _reconcile(self, survey: Mapping[str, Usage]) -> PinProgress:
        self._substitute(survey)
        now, stuck = time.monotonic(), False
        pinning: defaultdict[str, Any] = defaultdict(Counter)
        for pin, asked_at in list(self._asked_at.items()):
            assert pin.group
            native_id = pin.group.id.hex()
            silent = [
                n for n in pin.assignments if n in survey and native_id not in survey[n].reserved
            ]
            for node_id in silent:
                pinning[node_id].update(pin.needs(node_id))
            stuck |= not pin.granted and now > asked_at + _SLOW
            if now > asked_at + _PIN_TIMEOUT or (pin.granted and not silent):
                del self._asked_at[pin]
                if not pin.granted:
                    full = {n for n in silent if _lacks(survey[n], pin.needs(n))}
                    self._refuse(
                        pin, full or set(pin.assignments), "other Ray work took the resources"
                    )
        for pin in self._pins.values():
            for node_id, (busy_at, answer) in list(pin.vacating.items()):
                if pin.group and node_id in survey and pin.group.id.hex() in survey[node_id].busy:
                    pin.vacating[node_id] = now, answer
                elif now > busy_at + _QUIET:
                    del pin.vacating[node_id]
                    answer.set_result(None)
        return PinProgress(set(self._pins), pinning, stuck)


def _lacks(usage: Usage, needs: Amounts) -> bool:
    return any(usage.available.get(k, 0) < round(v, 4) for k, v in needs.items())
