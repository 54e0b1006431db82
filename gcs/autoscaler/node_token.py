"""The token that launched nodes are given, which is never the autoscaler's own."""

import os
import re
from contextlib import suppress

from gcs_client import Client
from gcs_common.model.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from gcs_common.transport.trust import Token

VARIABLE = "GCS_NODE_TOKEN"


def node_token(client: Client, name: str, run_id: str) -> str:
    """The token in the environment, or else one made for this run."""
    if given := os.environ.get(VARIABLE):
        try:
            token = Token.parse(given)
        except InvalidArgument as error:
            raise InvalidArgument(f"{VARIABLE}: the {error}") from None
        if token.secret == client.api.target.token.secret:
            raise InvalidArgument(f"{VARIABLE}: is the autoscaler's own token, not a node token")
        return token.reveal()
    try:
        return client.create_token(f"{name}-nodes-{run_id}", "node")
    except PermissionDenied:
        raise FailedPrecondition(
            f"nodes need a token of their own. Create one with the role node, and set {VARIABLE}"
        ) from None


def revoke_earlier(client: Client, name: str, run_id: str) -> None:
    """Void the tokens that earlier runs made, if this one may. No node may still be using them."""
    earlier = re.compile(f"{name}-nodes-(?!{run_id})[0-9a-f]{{{len(run_id)}}}")
    with suppress(PermissionDenied, NotFound):
        for info in client.list_tokens():
            if earlier.fullmatch(info.name):
                client.revoke_token(info.name)
