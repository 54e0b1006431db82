"""Connections to a daemon or an agent, their calls and retries, and whom they trust."""
