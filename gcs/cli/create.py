"""`gcs create`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from gcs.cli import options, output, shapes, text
from gcs.cli.connection import Record, connected
from gcs.cli.explain import print_explanation
from gcs.cli.spec_options import with_specs
from gcs.cli.wait import settle
from gcs_client import AlreadyExists, Client, FailedPrecondition, NotFound
from gcs_common.model.errors import quote
from gcs_common.model.requirements import option_name, parse_requirements
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec

_REASONS_SHOWN = 3


@with_specs
@connected
def create(
    client: Client,
    specs: list[PlacementGroupSpec],
    wait: Annotated[bool, typer.Option("--wait", help="Wait until each is placed.")] = False,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Create groups, all or none, which stay until they are removed.

    A named group that exists with the same spec is left as it is.

    \b
    Examples:
      gcs create -f train.yaml
      gcs create --name train --bundle GPU=8,CPU=32 --fallback 4xGPU=2,CPU=8
    """
    for spec in specs:
        spec.detached = True
    try:
        applied = _apply(client, specs)
    except AlreadyExists:
        # Someone else may have just applied the same spec.
        applied = _apply(client, specs)
    records = settle(client, [record for record, _ in applied], Record.CREATED, wait, timeout)
    if as_json:
        output.print_each(records)
        return
    for record, (_, new) in zip(records, applied, strict=True):
        identity = f"{record.name} ({text.short(record.placement_group_id)})"
        title = identity if record.name else shapes.title(record)
        output.say(f"{'created' if new else 'unchanged'} {title}: {shapes.standing(record)}")
        for index, reason in enumerate(record.passed_over[:_REASONS_SHOWN]):
            output.say(f"passed over {option_name(record, index)}: {reason}", indent=2)
    if len(records) == 1 and records[0].state == Record.PENDING:
        with suppress(FailedPrecondition):
            explanation = client.api.explain_group(records[0].placement_group_id).result()
            print_explanation(explanation, records[0].scheduling_strategy, indent=2)


def _apply(client: Client, specs: Sequence[PlacementGroupSpec]) -> list[tuple[Record, bool]]:
    """Each spec's group, and whether it had to be created."""
    lookups = {spec.name: client.api.get_group(spec.name) for spec in specs if spec.name}
    existing: dict[str, Record] = {}
    for name, lookup in lookups.items():
        with suppress(NotFound):
            if (record := lookup.result()).name == name:
                existing[name] = record
    for spec in specs:
        if spec.name in existing:
            _check_same(client, spec, existing[spec.name])
    missing = [spec for spec in specs if spec.name not in existing]
    created = iter(client.api.create_groups(missing).result() if missing else ())
    return [
        (existing[spec.name], False) if spec.name in existing else (next(created), True)
        for spec in specs
    ]


def _check_same(client: Client, spec: PlacementGroupSpec, record: Record) -> None:
    wanted, present = parse_requirements(spec), parse_requirements(record)
    if present.policy.time_limit and not wanted.policy.time_limit:
        # A group that asks for no time limit gets its team's longest, which may have changed since.
        teams = [team for team in client.quotas() if team.namespace == record.namespace]
        if any(team.quota.max_time_limit for team in teams):
            present = replace(present, policy=present.policy._replace(time_limit=None))
    if record.lease_id:
        difference = "belongs to a running client"
    elif wanted.policy != present.policy:
        difference = "has another policy"
    elif wanted.encoded != present.encoded:
        difference = "has other options"
    else:
        return
    raise AlreadyExists(
        f"a group named {quote(spec.name)} exists and {difference}. "
        "Remove it first with `gcs remove`, or choose another --name"
    )
