"""Learns whether a machine is there, and whether anything listens on a port of it."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

from gcs_common.transport.trust import Address


async def knock(address: Address, timeout: float) -> bool | None:
    """True if the port accepts, False if it refuses, and None if nothing can be told."""
    outcome = None
    with suppress(OSError):
        async with asyncio.timeout(timeout):
            # One by one, since asyncio merges the refusals of a name's hosts into a plain OSError.
            for host in await _resolve(address):
                try:
                    _, writer = await asyncio.open_connection(host, address.port)
                except OSError as error:
                    outcome = False if isinstance(error, ConnectionRefusedError) else outcome
                else:
                    writer.close()
                    return True
    return outcome


async def _resolve(address: Address) -> list[str]:
    with suppress(ValueError):
        return [str(ipaddress.ip_address(address.host))]
    found = await asyncio.get_running_loop().getaddrinfo(*address[:2], type=socket.SOCK_STREAM)
    return [str(place[0]) for *_, place in found]
