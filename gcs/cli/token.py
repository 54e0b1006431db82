"""`gcs token`."""

from typing import Annotated

import typer

from gcs.cli import options, output, text
from gcs.cli.connection import connect
from gcs_client import ROLES

token = typer.Typer(
    help="Create, list and revoke tokens. This takes an admin token.",
    no_args_is_help=True,
    add_completion=False,
)

Name = Annotated[str, typer.Argument(help="Whom the token is for. The log names callers by it.")]

_ROLE_NAMES = {role: name for name, role in ROLES.items()}


@token.command()
def create(
    name: Name,
    role: Annotated[str, typer.Option(help=f"One of {', '.join(ROLES)}.")] = "user",
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="A user's only namespace.")
    ] = None,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    with connect(address, token) as client:
        print(client.create_token(name, role, namespace=namespace))


@token.command("list")
def list_tokens(
    as_json: options.Json = False,
    address: options.Address = None,
    token: options.Token = None,
) -> None:
    """Show the tokens that are good, without their secrets."""
    with connect(address, token) as client:
        infos = client.list_tokens()
    if as_json:
        output.print_json(infos)
        return
    rows = [
        (i.name, _ROLE_NAMES[i.role], i.namespace or "-", text.moment(i.create_time), i.created_by)
        for i in infos
    ]
    output.table(("NAME", "ROLE", "NAMESPACE", "CREATED", "CREATED BY"), rows)


@token.command()
def revoke(name: Name, address: options.Address = None, token: options.Token = None) -> None:
    """Void a token, and end its open calls."""
    with connect(address, token) as client:
        client.revoke_token(name)
    output.say(f"revoked {name}")
