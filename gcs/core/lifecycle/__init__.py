"""Brings a group up to date after loss, confirmation, a planned move or a restart."""
