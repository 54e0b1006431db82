"""Adds new groups: all of those that one caller asks for, or none."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gcs.core.slicing import Sliced, for_each
from gcs.core.state import quota_transitions, records, transitions
from gcs.core.state.cluster import ClusterState
from gcs.core.state.events import Created, GroupChange
from gcs.core.state.group import Group, GroupStatus
from gcs.core.state.quota_transitions import max_time_limit
from gcs.core.state.spec import GroupSpec, Phase
from gcs_common.model.errors import AlreadyExists, quote

_PREPARED_PER_SLICE = 1000
_CREATED = (Created(),)


class Batch(NamedTuple):
    """Groups that do not exist yet, with their first records. Only the core looks inside."""

    specs: list[GroupSpec]
    changes: dict[Group, GroupChange]
    time_limits: set[tuple[str, float | None]]
    """Each namespace, with every `max_time_limit` that it had while the records were made."""


def create(state: ClusterState, specs: Sequence[GroupSpec]) -> None:
    """Add some groups, which ask for bundles at once."""
    _check(state, specs)
    for spec in specs:
        transitions.create(state, _new_group(state, spec, state.clock.now))


def prepare(state: ClusterState, specs: Iterable[GroupSpec], now: float) -> Sliced[Batch]:
    """Do all the work of creating many groups that changes nothing."""
    batch = Batch([], {}, set())

    def include(spec: GroupSpec) -> None:
        group = _new_group(state, spec, now)
        record = records.encode_group(group)
        batch.specs.append(spec)
        batch.time_limits.add((spec.namespace, max_time_limit(state, spec.namespace)))
        batch.changes[group] = GroupChange(group.spec, Phase.PENDING, record, _CREATED)

    yield from for_each(specs, include, _PREPARED_PER_SLICE)
    return batch


def create_batch(state: ClusterState, batch: Batch) -> None:
    """Add prepared groups, which then join the queue a part at a time."""
    if any(limit != max_time_limit(state, namespace) for namespace, limit in batch.time_limits):
        # Some records follow a quota that has changed since. That is too rare to be made fast.
        create(state, batch.specs)
    else:
        _check(state, batch.specs)
        transitions.create_batch(state, batch.changes)


def _new_group(state: ClusterState, spec: GroupSpec, now: float) -> Group:
    if state.accounts.with_quota:
        limited = quota_transitions.with_time_limit(state, spec.namespace, spec.requirements)
        spec = spec._replace(requirements=limited)
    return Group(spec, GroupStatus(now, now, now))


def _check(state: ClusterState, specs: Sequence[GroupSpec]) -> None:
    """Refuse a name that is taken, and what a team may not have."""
    names = set()
    for key in [(spec.namespace, spec.name) for spec in specs if spec.name]:
        if key in state.names or key in names:
            raise AlreadyExists(f"name: {quote(key[1])} is taken in the namespace {quote(key[0])}")
        names.add(key)
    asked = Counter([(spec.namespace, spec.requirements) for spec in specs])
    quota_transitions.check_new_groups(state, asked)
