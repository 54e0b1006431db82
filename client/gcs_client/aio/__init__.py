"""The client for asyncio: the same API, with `await` wherever the other blocks."""

from gcs_client.aio.client import Client, connect
from gcs_client.aio.group import PlacementGroup
from gcs_client.aio.job import Job

__all__ = ["Client", "Job", "PlacementGroup", "connect"]
