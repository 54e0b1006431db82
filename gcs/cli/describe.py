"""`gcs describe` and `gcs history`."""

import math
import time
from dataclasses import asdict
from itertools import groupby

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import Group, Record, connected, find_group
from gcs.cli.explain import print_explanation
from gcs_client import Client, history_of
from gcs_protos.v1.spec_pb2 import Policy

_PLACEMENT_ROWS = 32


@connected
def describe(client: Client, group: Group, as_json: options.Json = False) -> None:
    """Show a group: its options and why it has or lacks each, its bundles, and its history."""
    record = find_group(client, group)
    if as_json:
        output.print_json(record)
        return
    facts: dict[str, output.Cell] = {
        "Name": record.name,
        "ID": record.placement_group_id,
        "Namespace": record.namespace,
        "Owner": record.owner,
        "State": shapes.state(record),
        "Lifetime": "as long as its client" if record.lease_id else "until it is removed",
        "Policy": _policy(record.policy),
        "Time left": _time_left(record),
    }
    output.table((), [fact for fact in facts.items() if fact[1]])
    print()
    output.heading("Options")
    if record.state == Record.REMOVED:
        asked = enumerate(record.scheduling_strategy)
        output.table((), [(f"{i} {o.name}", shapes.option(o)) for i, o in asked], indent=2)
    else:
        explanation = client.api.explain_group(record.placement_group_id).result()
        print_explanation(explanation, record.scheduling_strategy, indent=2)
    if record.bundles:
        print()
        output.heading("Placement")
        _print_placement(
            record, {node.node_id: (node.name or node.hostname) for node in client.nodes()}
        )
    print()
    output.heading("History")
    _print_history(record, indent=2)


@connected
def history(client: Client, group: Group, as_json: options.Json = False) -> None:
    """Show when a group took which option and why, what it lost, and who moved or removed it."""
    record = find_group(client, group)
    if as_json:
        output.print_json([asdict(event) for event in history_of(record)])
    else:
        _print_history(record)


def _print_history(record: Record, indent: int = 0) -> None:
    output.table((), [(text.moment(e.time), e.description) for e in history_of(record)], indent)


def _policy(policy: Policy) -> str:
    never = policy.repair_timeout == math.inf
    facts = [
        f"priority {policy.priority}",
        "preemptible" * policy.preemptible,
        "upgrade" * policy.upgrade,
        f"fallback after {text.duration(policy.fallback_after)}",
        f"repair timeout {'never' if never else text.duration(policy.repair_timeout)}",
        f"grace period {text.duration(policy.grace_period)}",
        f"time limit {text.duration(policy.time_limit)}" if policy.time_limit else "",
    ]
    return ", ".join(filter(None, facts))


def _time_left(record: Record) -> str:
    if not record.policy.time_limit or record.state == Record.REMOVED:
        return ""
    left = record.policy.time_limit - record.held_seconds
    if not record.bundles:
        return f"{text.duration(left)}, which runs only while it holds bundles"
    end = record.held_since + left
    return f"{text.duration(end - time.time())}, until {text.moment(end)}"


def _print_placement(record: Record, hosts: dict[str, str]) -> None:
    """Print a row for each run of bundles that share a node."""
    asked = record.scheduling_strategy[record.active_option_index].bundles
    rows = []
    for node_id, run in groupby(range(len(asked)), lambda index: record.bundles[index].node_id):
        indexes = list(run)
        first, last = indexes[0], indexes[-1]
        devices = sorted({device for index in indexes for device in record.grants[index].devices})
        rows.append(
            (
                f"{first}-{last}" if last > first else str(first),
                text.short(node_id) or "lost",
                hosts.get(node_id) or "-",
                ",".join(map(str, devices)) or "-",
                shapes.bundles(asked[first : last + 1], selectors=False),
            )
        )
    output.table(("BUNDLES", "NODE", "HOST", "GPUS", "RESOURCES"), rows[:_PLACEMENT_ROWS], indent=2)
    if len(rows) > _PLACEMENT_ROWS:
        output.say(f"and {len(rows) - _PLACEMENT_ROWS:,} more; --json shows all.", indent=2)
