"""Writes the reference pages that come from the source."""
