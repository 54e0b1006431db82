"""Tells a dead agent from a dropped connection, by knocking on its port."""

import asyncio
from urllib.parse import unquote

from gcs.rpc import knock
from gcs_common.transport.trust import Address

_TIMEOUT = 2.0
_FIRST_DELAY = 0.005
_LONGEST_DELAY = 1.0


class Probe:
    """Knocks once at the start, since a refusal means nothing from a port that never answered."""

    def __init__(self, peer: str, port: int) -> None:
        # The host is where the agent's call came from, so no caller can aim the daemon elsewhere.
        self._address = Address.parse(unquote(peer).partition(":")[2])._replace(port=port)
        self._answered = asyncio.create_task(knock(self._address, _TIMEOUT))

    async def refused(self) -> bool:
        """Wait until the port refuses, or return False if it never answered."""
        if not await asyncio.shield(self._answered):
            return False
        delay = _FIRST_DELAY
        # A dying process closes its sockets one by one, so the first knock may still be answered.
        while await knock(self._address, _TIMEOUT) is not False:
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_DELAY)
        return True
