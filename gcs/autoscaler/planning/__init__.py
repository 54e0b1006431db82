"""Decides which nodes to launch for the waiting groups. It does no I/O."""
