"""`gcs backup`, `gcs restore` and `gcs release`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from gcs.cli import output, text
from gcs.cli.connection import connected, find_node
from gcs.store import open_store
from gcs.store.backup_file import read_backup, write_backup
from gcs_client import Client
from gcs_common.model.errors import FailedPrecondition, InvalidArgument
from gcs_common.transport import local

_RESTORE_TIMEOUT = 60.0


@connected
def backup(
    client: Client,
    file: Annotated[Path, typer.Argument(help="A new file. It will hold the cluster's keys.")],
) -> None:
    """Copy a running cluster's state to a file. This takes an admin token."""
    if file.exists():
        raise FailedPrecondition(f"{file} exists, and a backup never overwrites a file")
    taken = client.api.take_backup().result()
    write_backup(file, taken)
    print(f"wrote {len(taken.records):,} records to {file}")


def restore(
    ctx: typer.Context,
    file: Annotated[Path, typer.Argument(help="A file that `gcs backup` wrote.")],
    data_dir: Annotated[
        Path | None,
        typer.Option(envvar="GCS_DATA_DIR", help="A new data folder. Default: the user's."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(envvar="GCS_STORE", help="The URL of an empty PostgreSQL database instead."),
    ] = None,
) -> None:
    """Load a backup where no cluster is stored. Stop the old daemons first."""
    # The other commands need none of the daemon.
    from gcs.server.data_dir import DataDir
    from gcs.server.recovery import restore as restoring

    if _is_typed(ctx, "data_dir"):
        if _is_typed(ctx, "store"):
            raise InvalidArgument("give --data-dir or --store, not both")
        store = None
    taken = read_backup(file)
    with ExitStack() as stack:
        folder = data_dir or local.default_data_dir()
        location = store or stack.enter_context(closing(DataDir(folder))).database
        opened = stack.enter_context(closing(open_store(location, _RESTORE_TIMEOUT)))
        restoring.restore(taken, opened)
    print(f"restored the cluster as it was at {text.moment(taken.time)} into {opened}")
    print("Its old tokens are void, and its nodes take no new work until they are released.")
    print("Start the daemon on its old address, then run `gcs release`.")


def _is_typed(ctx: typer.Context, name: str) -> bool:
    source = ctx.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


@connected
def release(
    client: Client,
    node_ids: Annotated[list[str] | None, typer.Argument(help="Ids or hosts to release.")] = None,
    known: Annotated[
        bool,
        typer.Option("--known", help="Release those that are in the backup and lose no work."),
    ] = False,
    every: Annotated[bool, typer.Option("--all", help="Release all of them.")] = False,
) -> None:
    """List the nodes that a restore put in quarantine, or release some.

    A released node ends the work that the backup does not know, and is taken into use.
    """
    if bool(node_ids) + known + every > 1:
        raise InvalidArgument("give only one of node ids, --known and --all")
    if node_ids:
        listed = client.nodes()
        node_ids = [find_node(listed, typed).node_id for typed in node_ids]
    else:
        nodes = client.api.list_quarantined_nodes().result()
        if known:
            nodes = [node for node in nodes if node.known and not node.unknown_group_ids]
        if not nodes:
            print(f"no {'such ' if known else ''}node is in quarantine")
            return
        if not (known or every):
            rows = [
                [n.node_id, n.hostname, "yes" if n.known else "no", ", ".join(n.unknown_group_ids)]
                for n in nodes
            ]
            output.table(("NODE", "HOST", "IN BACKUP", "GROUPS WHOSE WORK A RELEASE ENDS"), rows)
            return
        node_ids = [node.node_id for node in nodes]
    client.api.release_nodes(node_ids).result()
    for node_id in node_ids:
        print(f"released {node_id}")
