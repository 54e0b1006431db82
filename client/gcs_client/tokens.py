"""The calls with which an admin manages tokens, as futures."""

from concurrent.futures import Future

from gcs_client.pages import collect
from gcs_client.session import Session
from gcs_client.specs import text
from gcs_common.model.errors import InvalidArgument, quote
from gcs_protos.v1 import token_service_pb2 as pb

ROLES = {name.lower().replace("_", "-"): role for name, role in pb.TokenInfo.Role.items() if role}
"""The roles, by the names that users write."""


def create(session: Session, name: str, role: str, namespace: str | None) -> Future[str]:
    """Make a token."""
    if (known := ROLES.get(text(role, "role").lower().replace("_", "-"))) is None:
        raise InvalidArgument(f"role: is {quote(role)}, must be one of {', '.join(ROLES)}")
    if namespace is None:
        namespace = session.namespace if known == pb.TokenInfo.USER else ""
    request = pb.CreateTokenRequest(
        request_id=session.request_id(),
        name=text(name, "name"),
        role=known,
        namespace=text(namespace, "namespace"),
    )
    return session.convert(request, pb.CreateTokenResponse, lambda response: response.token)


def list_all(session: Session) -> Future[list[pb.TokenInfo]]:
    """Fetch the records of tokens."""
    request = pb.ListTokensRequest()
    return collect(session.call, request, pb.ListTokensResponse, lambda page: page.tokens)


def revoke(session: Session, name: str) -> Future[pb.RevokeTokenResponse]:
    """Void a token."""
    request = pb.RevokeTokenRequest(request_id=session.request_id(), name=text(name, "name"))
    return session.call(request, pb.RevokeTokenResponse)
