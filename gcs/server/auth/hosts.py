"""The host by which other machines reach a daemon."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

from gcs_common.transport.trust import Address

LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
"""The hosts that stand for every interface, and how this machine reaches each."""


def public_host(listen: Address) -> str:
    """The host that is listened on, or the main interface's. Empty if only loopback will do."""
    if listen.host not in LOOPBACK_OF:
        return "" if listen.is_loopback else listen.host
    import psutil  # Slow to import, and most daemons listen on loopback.

    main, states = _default_interfaces(), psutil.net_if_stats()
    families = (socket.AF_INET, socket.AF_INET6) if listen.host == "::" else (socket.AF_INET,)
    found = [
        (name not in main, entry.family, ip)
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup
        for entry in entries
        if entry.family in families
        and not ((ip := ipaddress.ip_address(entry.address)).is_loopback or ip.is_link_local)
    ]
    return str(min(found, key=lambda each: each[:2])[2]) if found else ""


def _default_interfaces() -> set[str]:
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        return {name for name, destination, *_ in routes if destination == "00000000"}
    return set()
