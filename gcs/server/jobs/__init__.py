"""Detached runs: their records, their supervision and their output."""
