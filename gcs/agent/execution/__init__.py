"""Runs tasks and ranks in the node's bundles."""
