"""Keeps users' work off a node on which it could read an admin token, and so become admin."""

from contextlib import suppress
from pathlib import Path

import structlog

from gcs_common.model.errors import GcsError
from gcs_common.model.labels import ADMINS_ONLY
from gcs_common.transport import local
from gcs_common.transport.trust import Token
from gcs_protos.v1.node_pb2 import NodeSpec
from gcs_protos.v1.node_service_pb2 import EnrollAgentResponse

log = structlog.get_logger()


def guard(spec: NodeSpec, identity: EnrollAgentResponse, token: Token) -> None:
    """Label the node as for admins only if it needs that, unless its operator has decided."""
    if spec.labels.get(ADMINS_ONLY) == "false":
        del spec.labels[ADMINS_ONLY]
    elif ADMINS_ONLY not in spec.labels and (where := _find(identity, token)):
        spec.labels[ADMINS_ONLY] = "true"
        log.info(
            "taking only admins' work, since work here could read an admin token",
            token_in=where,
            to_allow_users=f"--label {ADMINS_ONLY}=false",
        )


def _find(identity: EnrollAgentResponse, token: Token) -> str:
    """Work runs as the agent's user, and can read all that the agent can."""
    for folder in (Path(identity.data_dir), local.local_data_dir(), local.default_data_dir()):
        with suppress(GcsError):
            found = local.Credentials.read(folder)
            if found and token.root in (b"", Token.parse(found.token).root):
                return str(folder / local.CREDENTIALS_FILE)
    return "the agent's own environment or command line" if identity.is_admin else ""
