"""Connections to a daemon or an agent, the calls that they carry, and whom they trust."""
