"""The certificate with which an agent proves itself, renewed long before it expires."""

import asyncio

import structlog

from gcs.rpc import KeyPair
from gcs_common.model.errors import GcsError
from gcs_common.transport.connection import Connection
from gcs_protos.v1.node_service_pb2 import EnrollAgentRequest, EnrollAgentResponse

log = structlog.get_logger()

_RETRY_INTERVAL = 60.0


class Certificate:
    """Connections that are open outlast a renewal, and new ones see the new certificate."""

    def __init__(self, enrolment: EnrollAgentResponse) -> None:
        self._enrolment = enrolment

    def current(self) -> list[KeyPair]:
        """What to show a new connection. Any thread may ask."""
        enrolment = self._enrolment
        return [KeyPair(enrolment.private_key, enrolment.certificate)]

    async def keep_fresh(self, connection: Connection) -> None:
        """Renew whenever the daemon said to, until cancelled."""
        request = EnrollAgentRequest(agent_id=self._enrolment.agent_id)
        delay = self._enrolment.renew_after
        while True:
            await asyncio.sleep(delay)
            try:
                renewal = connection.call(request, EnrollAgentResponse)
                self._enrolment = await asyncio.wrap_future(renewal)
                delay = self._enrolment.renew_after
            except GcsError as error:
                log.warning("cannot renew the certificate", cause=str(error))
                delay = min(delay, _RETRY_INTERVAL)
