"""One seed of the scheduler alone, while three teams compete for two models of GPU.

Spells of arrivals, endings, faults and new quotas alternate with calms in which nothing comes from
outside. What is checked is worked out from stored records alone.
"""

from collections import Counter
from itertools import count
from random import Random

from gcs.core.state.events import Released
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.quantities import UNIT
from gcs_protos.v1.group_pb2 import Notice
from tests.core import invariants
from tests.core.world import World, gpu, option

_TEAMS, _MODELS, _NODES_EACH, _GPUS = "abc", ("H100", "A100"), 3, 4
_SHAPES = [gpu(1), gpu(1), gpu(1, 1), gpu(1, 1, 1), gpu(2), gpu(4), gpu(4, 4)]
_LIVE = 24
_GRACE, _HOUR = 30, 3600


class Lab(World):
    def __init__(self, seed):
        self.random = Random(seed)
        super().__init__(min_runtime=self.random.choice([0, 0, 100]))
        self.seen, self.evictions = set(), 0
        self._groups, self._holdings, self._serials = [], Counter(), count()
        for model in _MODELS * _NODES_EACH:
            self._join(model)
        for team in _TEAMS:
            self._set_quota(team)

    def run(self, spells=4):
        actions = [self._submit] * 10 + [self._end] * 5 + [self._replace_node, self._disturb]
        for _ in range(spells):
            for _ in range(30):
                self.random.choice(actions)()
                self.evictions = 0
                self.wait(pause := self.random.choice([0, 10, 600]))
                for team in _TEAMS if pause == 600 else ():
                    self._check_is_not_owed(team)
            self._calm()
        return self

    def step(self):
        decisions = super().step()
        for change in decisions.groups:
            for event in change.events:
                if isinstance(event, Released) and event.reason == Notice.EVICTION:
                    self.evictions += 1
                    self.seen.add(event.claim.name)
        assert self.evictions <= _LIVE, "evictions cycle"
        self._check_limits()
        return decisions

    def _join(self, model):
        self.add_node(f"{model}-{next(self._serials)}", {ACCELERATOR_TYPE: model}, GPU=_GPUS)

    def _set_quota(self, team):
        """The guarantees of all teams never exceed the nodes."""
        pick = self.random.choice
        guarantee = {f"GPU:{model}": n for model in _MODELS if (n := pick([0, 2, 4]))}
        if self.random.random() < 0.2:
            guarantee["GPU"] = 8
        limit = pick([{}, {}, {"GPU": 10}, {"GPU:H100": 4}])
        self.set_quota(team, guarantee=guarantee, limit=limit, weight=pick([1, 2]))

    def _submit(self):
        pick = self.random.choice
        models = pick([[None], ["H100"], ["A100"], ["H100", "A100"]])
        selectors = [model and {ACCELERATOR_TYPE: model} for model in models]
        if len(self._groups) >= _LIVE:
            self._end()
        group = self.create(
            *(option(pick(_SHAPES), on=selector) for selector in selectors),
            namespace=pick(_TEAMS),
            priority=pick([0, 0, 1, 2]),
            preemptible=pick([True, True, False]),
            upgrade=pick([False, False, True]),
            working=pick([False, True]),
            grace_period=_GRACE,
        )
        self._groups.append(group)

    def _end(self):
        if self._groups:
            self.remove(self._groups.pop(self.random.randrange(len(self._groups))))

    def _replace_node(self):
        self.kill(node_id := self.random.choice(sorted(self.nodes)))
        self.wait(self.random.choice([0, 100]))
        self._join(node_id.partition("-")[0])

    def _disturb(self):
        if self.random.random() < 0.5:
            self.restart(downtime=1)
        elif not any(group.nodes and not group.policy.preemptible for group in self._groups):
            self._set_quota(self.random.choice(_TEAMS))

    def _calm(self):
        self.wait(2 * _HOUR)
        before = self.evictions
        for _ in range(3):
            self.wait(4 * _HOUR)
            self.settle()
            invariants.check_nobody_overslept(self.scheduler, strictly=True)
        assert self.evictions == before, "evictions cycle"
        for team in _TEAMS:
            self._check_is_not_owed(team)
            on = {ACCELERATOR_TYPE: self.random.choice(_MODELS)}
            urgent = self.create(option(gpu(1, 1), on=on), namespace=team, priority=3)
            self._groups.append(urgent)
            self.evictions = 0
            self.wait(600)
            self._check_is_not_owed(team)

    def _held(self):
        held = Counter()
        for record in self.live_records().values():
            for key, units in invariants.charged(record, self.nodes).items():
                held[record.namespace, key] += units
        return held

    def _check_limits(self):
        """A team may be over a limit that was lowered, but may not add to that."""
        before, self._holdings = self._holdings, self._held()
        for (team, key), units in self._holdings.items():
            if units > before[team, key] and (limit := self.quotas[team].limit.get(key)):
                assert units <= limit, f"{team} has passed its limit"
                if units == limit:
                    self.seen.add("at its limit")

    def _check_is_not_owed(self, team):
        """A team's next group does not wait for single GPUs that are guaranteed to it."""
        waiting = [g for g in self._groups if g.namespace == team and g.state != "CREATED"]
        first = min(waiting, key=lambda g: (-g.policy.priority, g.sequence), default=None)
        quota, held = self.quotas[team], self._holdings
        for wanted in first.scheduling_strategy if first and not first.nodes else ():
            bundle, asked = wanted.bundles[0], len(wanted.bundles) * UNIT
            key = f"GPU:{bundle.label_selector.get(ACCELERATOR_TYPE)}"
            is_allowed = all(held[team, k] + asked <= n for k, n in quota.limit.items())
            if bundle.resources["GPU"] == 1 and is_allowed:
                assert held[team, key] + asked > quota.guarantee.get(key, 0), f"{first.id} is owed"
