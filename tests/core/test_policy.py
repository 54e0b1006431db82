"""Another policy can be put behind the scheduling cycle, and only transitions change a group."""

import ast
from collections import Counter
from dataclasses import fields
from pathlib import Path

import gcs.core
from gcs.core import Scheduler
from gcs.core.policy.priority import PriorityPolicy
from gcs.core.state.group import GroupStatus, RequestKind
from tests.core.world import cpu


class FewestGroupsFirst(PriorityPolicy):
    """A queue for each namespace, in an order that changes with every placement."""

    def position(self, group, kind=RequestKind.NEW):
        return super().position(group, kind)._replace(queue=group.spec.namespace)

    def sort_key(self, position):
        placed = Counter(group.spec.namespace for group in self._state.placed)
        return placed[position.queue], position.order


def test_a_policy_may_reorder_the_queues_after_every_placement(world):
    world.scheduler = Scheduler(world.settings, world.now, policy=FewestGroupsFirst)
    world.add_node("a", CPU=12)
    holder = world.create(cpu(12))
    a = [world.create(cpu(size), namespace="a") for size in (2, 2, 3, 1)]
    b = [world.create(cpu(size), namespace="b") for size in (2, 1, 2, 3)]
    seen = len(world.decisions)
    world.remove(holder)
    sent = [held for step in world.decisions[seen:] for held in step.assignments if held.bundles]
    assert [held.placement_group_id for held in sent] == [
        group.id for group in (a[0], b[0], a[1], b[1], a[2], b[2])
    ]
    late = world.create(cpu(1), namespace="c")
    assert [r.placement_group_id for r in world.demand()] == [late.id, a[3].id, b[3].id]
    assert b[3].explain().ahead_count == 2


def test_only_the_transitions_assign_to_a_status():
    names, writers = {field.name for field in fields(GroupStatus)}, set()
    for path in Path(gcs.core.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_stored and node.attr in names and ast.unparse(node.value).endswith("status"):
                writers.add(path.name)
    assert writers == {"transitions.py"}
