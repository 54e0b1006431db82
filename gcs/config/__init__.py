"""Reads what users write: YAML or JSON files, and the amounts and durations in files and flags.

Describe a file with a `gcs.config.model.Model`, and read it with `gcs.config.reader.document`.
`gcs.config.amounts` stands alone, so that reading a flag does not import pydantic.
"""
