"""`gcs explain` and `gcs plan`."""

from collections.abc import Sequence
from dataclasses import asdict

from gcs.cli import options, output, shapes
from gcs.cli.connection import Group, connected, find_group
from gcs.cli.output import Colored
from gcs.cli.spec_options import with_specs
from gcs_client import Client, Explanation
from gcs_common.model.requirements import parse_requirements
from gcs_protos.v1.spec_pb2 import PlacementGroupSpec, SchedulingOption

_VERDICTS = {
    "ACTIVE": Colored("active", "green"),
    "FITS_NOW": Colored("fits now", "green"),
    "FITS_LATER": Colored("fits later", "yellow"),
    "OVER_QUOTA": Colored("over quota", "yellow"),
    "INFEASIBLE": Colored("cannot fit", "red"),
    "UNDECIDED": Colored("undecided", "yellow"),
}


@connected
def explain(client: Client, group: Group, as_json: options.Json = False) -> None:
    """Say for each option of a group whether it fits, and what stands in the way."""
    record = find_group(client, group)
    explanation = client.api.explain_group(record.placement_group_id).result()
    if as_json:
        output.print_json(asdict(explanation))
    else:
        print_explanation(explanation, record.scheduling_strategy)


@with_specs
@connected
def plan(client: Client, specs: list[PlacementGroupSpec], as_json: options.Json = False) -> None:
    """Say what `gcs create` would get, and change nothing. Several groups are each tried alone."""
    explanations = [answer.result() for answer in list(map(client.api.plan, specs))]
    if as_json:
        output.print_each([asdict(explanation) for explanation in explanations])
        return
    for number, (spec, explanation) in enumerate(zip(specs, explanations, strict=True), 1):
        if len(specs) > 1:
            output.heading(spec.name or f"Group {number}")
        print_explanation(explanation, [o.to_proto() for o in parse_requirements(spec).options])


def print_explanation(
    explanation: Explanation, asked: Sequence[SchedulingOption], indent: int = 0
) -> None:
    """Print a group's ladder of options, each with its verdict and the reasons for that."""
    output.table((), [[explanation.summary]], indent)
    rows: list[output.Row] = []
    for told in explanation.options:
        mark = "*" if told.verdict == "ACTIVE" else " "
        name = f"{mark} {told.option_index} {told.name}".rstrip()
        rows.append((name, _VERDICTS[told.verdict], shapes.option(asked[told.option_index])))
        rows += [("", "", detail) for detail in told.details]
    output.table(("  OPTION", "VERDICT", "BUNDLES"), rows, indent)
    output.table((), [[detail] for detail in explanation.details], indent)
