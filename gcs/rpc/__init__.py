"""Serves RPCs, plain or multiplexed, to one set of handlers. Daemon and agent both use it."""

from gcs.rpc.call import Call
from gcs.rpc.ports import knock
from gcs.rpc.router import Router
from gcs.rpc.server import KeyPair, listen, make_server, raise_descriptor_limit

__all__ = ["Call", "KeyPair", "Router", "knock", "listen", "make_server", "raise_descriptor_limit"]
