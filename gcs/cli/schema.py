"""`gcs schema`."""

import json

from gcs.config.spec import SpecFile


def schema() -> None:
    """Print the JSON Schema of a spec file, for an editor to complete and check keys with."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | SpecFile.model_json_schema(), indent=2))
