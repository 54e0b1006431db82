"""`gcs status`."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gcs.cli import options, output, text
from gcs.cli.connection import Record, connected
from gcs.cli.demand import print_demand, title
from gcs.cli.groups import print_groups
from gcs.cli.nodes import print_nodes, reserved_for, state
from gcs.listing import groups as listing
from gcs_client import Client, GangResourceRequest, Node
from gcs_common.model.ray_names import IMPLICIT

_ROWS = 10


@connected
def status(client: Client, as_json: options.Json = False) -> None:
    """Show the cluster at a glance: its nodes, the groups of every namespace, and what waits."""
    api = client.api
    pending = api.list_nodes(), api.list_groups(all_namespaces=True), api.list_demand()
    nodes, groups, demand = pending[0].result(), pending[1].result(), pending[2].result()
    if as_json:
        output.print_json({"nodes": nodes, "groups": groups, "demand": demand})
        return

    live = [node for node in nodes if node.alive]
    output.heading(f"Nodes: {_tally(state(node).text for node in nodes)}")
    if live:
        output.say(f"In use: {_totals(live)}", indent=2)
        print_nodes(live[:_ROWS], reserved_for(demand, api.namespace), indent=2)
        _print_rest(len(live), "gcs nodes")
        if any(node.quarantined for node in live):
            output.say("`gcs release` takes nodes out of quarantine.", indent=2)
    else:
        output.say("`gcs node` adds this machine.", indent=2)

    print()
    output.heading(f"Groups: {_tally(Record.State.Name(group.state) for group in groups)}")
    if groups:
        by_id = {group.placement_group_id: group for group in groups}
        summaries, places = map(listing.summarize, groups), listing.places_of(demand)
        shown = [by_id[group.id] for group in listing.needing_attention(summaries, places, _ROWS)]
        print_groups(shown, any(g.namespace != api.namespace for g in shown), indent=2)
        _print_rest(len(groups), "gcs list -A")
    else:
        output.say("`gcs create --bundle CPU=1` asks for one.", indent=2)

    print()
    output.heading(f"Pending demand: {text.count(len(demand), 'group') if demand else 'none'}")
    if demand:
        print_demand(demand[:_ROWS], api.namespace, indent=2)
        _print_rest(len(demand), "gcs demand")
        _print_troubles(demand, api.namespace)
        output.say("`gcs explain GROUP` says why a group waits.", indent=2)


def _print_troubles(demand: Sequence[GangResourceRequest], namespace: str) -> None:
    """Flag the stuck groups, however far back in the queue they are."""
    stuck = [f"{title(r, namespace)} ({why})" for r in demand if (why := listing.stalled(r))]
    if stuck:
        warning = f"Behind work that may never end: {text.some(stuck)}."
        output.table((), [[output.Colored(warning, "red")]], indent=2)


def _tally(states: Iterable[str]) -> str:
    counts = Counter(states).most_common()
    return ", ".join(f"{count:,} {name.lower()}" for name, count in counts) or "none"


def _totals(nodes: Sequence[Node]) -> str:
    total: dict[str, float] = {}
    free: dict[str, float] = {}
    for node in nodes:
        for name, amount in node.resources_total.items():
            total[name] = total.get(name, 0) + amount
            free[name] = free.get(name, 0) + node.resources_available[name]
    uses = [
        f"{text.amount(name, total[name] - free[name])}/{text.amount(name, total[name])} {name}"
        for name in sorted(total)
        if not name.startswith(IMPLICIT)
    ]
    return text.some(uses, most=6)


def _print_rest(count: int, command: str) -> None:
    if count > _ROWS:
        output.say(f"and {count - _ROWS:,} more; `{command}` shows all.", indent=2)
