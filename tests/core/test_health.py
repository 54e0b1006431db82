"""Nodes whose health checks fail."""

from tests.core.world import cpu


def unhealthy(world):
    return {id_ for id_, node in world.nodes.items() if node.unhealthy}


def test_a_node_takes_nothing_while_its_check_fails_and_keeps_what_it_has(world):
    world.add_node("a", CPU=2)
    first = world.create(cpu(1))
    world.set_health("a", "no disk")
    second = world.create(cpu(1))
    world.restart()
    assert (first.state, second.state, second.infeasible) == ("CREATED", "PENDING", False)
    world.set_health("a", "")
    assert second.state == "CREATED"


def test_a_check_that_fails_on_most_nodes_is_ignored(world):
    world.add_nodes("abcde", CPU=1)
    for node_id in "ab":
        world.set_health(node_id, "not found")
    gang = world.create(cpu(1) * 5)
    assert unhealthy(world) == {"a", "b"} and gang.state == "PENDING"
    world.set_health("c", "not found")
    assert not unhealthy(world) and gang.state == "CREATED"
    world.restart()
    world.set_health("a", "not found at all")
    assert not unhealthy(world)
    world.add_node("f", CPU=1)
    assert unhealthy(world) == {"a", "b", "c"}
    world.kill("f")
    assert not unhealthy(world)
    world.kill("c")
    assert unhealthy(world) == {"a", "b"}
