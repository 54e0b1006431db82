"""Decides when an agent or a client has gone."""
