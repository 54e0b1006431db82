"""A client that changes groups as fast as it can, and keeps a history."""

import random

from gcs_client import PlacementGroupTableData
from tests.chaos.history import Created, Listed, Paused, Removed, Seen

MOST_GROUPS = 20
MOST_BUNDLES = 3


class Writer:
    """Its groups have no names, so nothing but the `request_id` keeps a retry from making more."""

    def __init__(self, client, seed):
        self.history = []
        self.writes = 0
        self._client = client
        self._random = random.Random(seed)
        self._groups = {}

    def run(self, stop):
        while not stop.is_set():
            group = self._random.choice(list(self._groups.values())) if self._groups else None
            roll = self._random.random()
            if group is None or (roll < 0.4 and len(self._groups) < MOST_GROUPS):
                self._create()
            elif roll < 0.7:
                self._remove()
            else:
                paused = roll < 0.8
                (group.pause if paused else group.resume)()
                self.history.append(Paused(group.id, paused))
            self.writes += 1
            # A lost creation that is removed before the next listing would go unseen.
            self.history.append(Listed([Seen.of(record) for record in self.records()]))

    def records(self) -> list[PlacementGroupTableData]:
        return self._client.api.list_groups().result()

    def _create(self):
        count = self._random.randint(1, min(4, MOST_GROUPS - len(self._groups)))
        groups = self._client.placement_groups([self._spec() for _ in range(count)])
        self._groups.update((group.id, group) for group in groups)
        self.history.append(Created([group.id for group in groups]))

    def _remove(self):
        ids = self._random.sample(list(self._groups), min(2, len(self._groups)))
        self._client.remove_placement_groups(ids)
        for group_id in ids:
            del self._groups[group_id]
        self.history.append(Removed(ids))

    def _spec(self):
        bundles = [{"slot": 1}] * self._random.randint(1, MOST_BUNDLES)
        return {
            "bundles": [{"slot": 1, self._random.choice(["slot", "absent"]): 1}],
            "fallback_options": [{"bundles": bundles, "strategy": "SPREAD"}],
            "lifetime": self._random.choice([None, "detached"]),
        }
