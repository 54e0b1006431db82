"""Brings a cluster back from a backup."""
