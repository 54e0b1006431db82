"""One seed in which teams have quotas under faults, and usage is held against a sum of its own."""

from collections import Counter
from itertools import count, pairwise

import pytest

from gcs.store import Table
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.quotas import MODEL_PREFIX
from gcs_protos.v1 import quota_service_pb2 as pb
from gcs_protos.v1.node_pb2 import Node
from gcs_protos.v1.quota_pb2 import Quota
from gcs_protos.v1.usage_pb2 import UsagePoint
from tests.core import invariants
from tests.simulation.daemon import read_quotas
from tests.simulation.disk import Disk
from tests.simulation.simulation import Simulation

_TEAMS = ("red", "green", "blue")
_JOURNAL = "journal"


class JournalingDisk(Disk):
    """Adds to each commit what its records say that every owner holds.

    A power cut that loses the commit loses that entry too.
    """

    def __init__(self, simulation):
        super().__init__(simulation.random)
        self._simulation, self._serials, self._ahead = simulation, count(), 0

    @property
    def now(self):
        """The daemon's clock, unless that would take usage back in time."""
        return self._simulation.timeline.now + self._simulation.skew + self._ahead

    def journal(self):
        return [(0, Counter()), *(entry for _, entry in self.read(_JOURNAL))]

    def quotas(self, changes={}):  # noqa: B006
        return read_quotas(tuple(self._after(changes, Table.QUOTAS)))

    def begin_term(self, at_least=0):
        self._ahead, (changed, self._last) = 0, self.journal()[-1]
        # A new guarantee is a change of usage too, though no owner's holdings change.
        points = [UsagePoint.FromString(point) for _, point in self.read(Table.USAGE)]
        self._ahead = max(0, max([changed, *(point.time for point in points)]) - self.now)
        return super().begin_term(at_least)

    def commit(self, changes, *, sync=True):
        assert sync or Table.QUOTAS not in changes, "a quota was not synced"
        if Table.GROUPS in changes and (held := self._held(changes)) != self._last:
            self._check_limits(self._last, held, [self.quotas(), self.quotas(changes)])
            changes = {**changes, _JOURNAL: {next(self._serials): (self.now, held)}}
            self._last = held
        super().commit(changes, sync=sync)

    def _held(self, changes):
        nodes = {n.node_id: n for n in map(Node.FromString, self._after(changes, Table.NODES))}
        held = Counter()
        for record in map(invariants.read, self._after(changes, Table.GROUPS)):
            for key, units in invariants.charged(record, nodes).items() if record.bundles else ():
                held[record.namespace, record.owner, key] += units
        return held

    def _after(self, changes, table):
        return filter(None, (dict(self.read(table)) | changes.get(table, {})).values())

    def _check_limits(self, before, after, in_force):
        """Nobody gains beyond a limit. One that has been lowered takes nothing away."""
        for team, owner, key in after - before:
            for field, owners in (("limit", None), ("owner_limit", owner)):
                old, new = (
                    sum(
                        n
                        for (t, o, k), n in held.items()
                        if (t, k) == (team, key) and owners in (None, o)
                    )
                    for held in (before, after)
                )
                bounds = [getattr(quotas.get(team), field, {}).get(key, new) for quotas in in_force]
                assert new <= max(old, *bounds), f"{team} has passed its {field} of {key}"


class QuotaSimulation(Simulation):
    def __init__(self, seed, verbose=False):
        super().__init__(seed, verbose)
        self.disk = JournalingDisk(self)
        self.models = {"a1": "H100", "a2": "A100", "b1": "H100"}

    def namespace(self):
        return self.random.choice(_TEAMS)

    def note_commit(self, record):
        super().note_commit(record)
        self.seen.update("reclaimed" for event in record.history if "reclaim" in event.cause)

    def _requests(self):
        return super()._requests() | {self.set_quota: 1.5, self.remove_quota: 0.3}

    def set_quota(self):
        pick = self.random.choice
        quota = Quota(
            namespace=self.namespace(),
            guarantee=pick([{}, {"CPU": 2}, {"CPU": 6}, {"GPU:H100": 1}, {"CPU": 4, "GPU": 1}]),
            limit=pick([{}, {}, {"CPU": 6}, {"GPU": 1}, {"GPU:H100": 1, "GPU:A100": 0}]),
            owner_limit=pick([{}, {}, {"CPU": 3}]),
            weight=pick([1, 3]),
            max_time_limit=pick([None, None, 200]),
        )
        self._client().write(pb.SetQuotasRequest(quotas=[quota]))

    def remove_quota(self):
        self._client().write(pb.SetQuotasRequest(remove=[self.namespace()]))

    def _heal(self):
        """The cluster must come to rest under its quotas, and then owe nobody without them."""
        super()._heal()
        self._check_usage()
        self._client().write(pb.SetQuotasRequest(remove=self.disk.quotas()))
        self._judge()

    def _empty(self):
        super()._empty()
        self._check_usage()

    def _check_usage(self):
        journal, now, answers = self.disk.journal(), int(self.disk.now), []
        cuts = [int(time) + self.random.choice([0, 1]) for time, _ in self._any(journal)]
        periods = [(0, now), *pairwise(sorted([0, now, *(min(cut, now) for cut in cuts)]))]
        for since, until in periods:
            request = pb.ListUsageRequest(
                since=since, until=until, by=["namespace", "owner", "model"]
            )
            self._client().call(request, answers.append)
            self.timeline.run_for(1)
            records = answers.pop().records
            # Old changes are merged, and then the answer says over how long.
            slack = 2 * 24 * max((record.resolution for record in records), default=0)
            reported, summed = _unit_seconds(records), _sum(journal, since, until)
            for key in reported | summed:
                expected = pytest.approx(summed[key] / UNIT, abs=slack + 1e-4)
                assert reported[key] == expected, f"the usage of {key} is wrong"


def _unit_seconds(records):
    used = Counter()
    for record in records:
        for resource, hours in record.hours.items():
            used[record.namespace, record.owner, resource] += hours * 3600
        if record.model:
            key = record.namespace, record.owner, MODEL_PREFIX + record.model
            used[key] += record.hours[GPU] * 3600
    return used


def _sum(journal, since, until):
    used = Counter()
    for (start, held), (end, _) in pairwise([*journal, (until, None)]):
        seconds = max(0, min(end, until) - max(start, since))
        used.update({key: units * seconds for key, units in held.items()})
    return used
