"""Ask a gcs-placement daemon for placement groups, and run work in them."""

import importlib
import sys
from typing import TYPE_CHECKING

from gcs_client import closing as closing
from gcs_client.elastic import elastic
from gcs_common.model.errors import (
    AlreadyExists,
    BarrierBroken,
    BarrierError,
    BarrierTimeout,
    ClientClosed,
    FailedPrecondition,
    GcsError,
    GroupMoved,
    GroupRemoved,
    InfeasibleOnActiveOption,
    InvalidArgument,
    NodeLost,
    NotFound,
    OutOfMemory,
    Overloaded,
    PermissionDenied,
    RankFailed,
    SerializationError,
    TaskError,
    TryAgain,
    Unauthenticated,
    Unavailable,
    WorkerCrashed,
)
from gcs_common.work.context import Context, barrier, context

# Workers import this package too, and should not wait for gRPC and protobuf, so the names that
# need those are imported on first use.
if TYPE_CHECKING:
    from gcs_client import aio
    from gcs_client import ray as ray  # Not in __all__, where it would shadow Ray itself.
    from gcs_client.api import ROLES, Api
    from gcs_client.client import Client, connect
    from gcs_client.explanations import Explanation, OptionExplanation
    from gcs_client.group import PlacementGroup
    from gcs_client.history import HistoryEvent, history_of
    from gcs_client.job import Job
    from gcs_client.snapshots import BundleSpec, Option, PlacedBundle, Placement
    from gcs_client.work.executor import Executor
    from gcs_protos.v1.demand_pb2 import GangResourceRequest
    from gcs_protos.v1.event_pb2 import ClusterEvent
    from gcs_protos.v1.group_pb2 import PlacementGroupTableData
    from gcs_protos.v1.job_pb2 import JobRecord
    from gcs_protos.v1.node_pb2 import Node
else:

    def __getattr__(name):
        if name in ("aio", "ray"):
            return importlib.import_module(f"gcs_client.{name}")
        for module in _LAZY if name in __all__ else ():
            if name in vars(found := importlib.import_module(module)):
                return globals().setdefault(name, vars(found)[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


# Searched in this order, so the slowest to import comes last.
_LAZY = (
    "gcs_client.api",
    "gcs_client.client",
    "gcs_client.explanations",
    "gcs_client.group",
    "gcs_client.history",
    "gcs_client.job",
    "gcs_client.snapshots",
    "gcs_protos.v1.demand_pb2",
    "gcs_protos.v1.group_pb2",
    "gcs_protos.v1.node_pb2",
    "gcs_client.work.executor",
)

__all__ = [
    "ROLES",
    "AlreadyExists",
    "Api",
    "BarrierBroken",
    "BarrierError",
    "BarrierTimeout",
    "BundleSpec",
    "Client",
    "ClientClosed",
    "ClusterEvent",
    "Context",
    "Executor",
    "Explanation",
    "FailedPrecondition",
    "GangResourceRequest",
    "GcsError",
    "GroupMoved",
    "GroupRemoved",
    "HistoryEvent",
    "InfeasibleOnActiveOption",
    "InvalidArgument",
    "Job",
    "JobRecord",
    "Node",
    "NodeLost",
    "NotFound",
    "Option",
    "OptionExplanation",
    "OutOfMemory",
    "Overloaded",
    "PermissionDenied",
    "PlacedBundle",
    "Placement",
    "PlacementGroup",
    "PlacementGroupTableData",
    "RankFailed",
    "SerializationError",
    "TaskError",
    "TryAgain",
    "Unauthenticated",
    "Unavailable",
    "WorkerCrashed",
    "aio",
    "barrier",
    "connect",
    "context",
    "elastic",
    "history_of",
]

# Version 0.1.0 pickled its errors and contexts under the names of these modules.
sys.modules["gcs_client.errors"] = sys.modules["gcs_protos.errors"] = sys.modules[
    "gcs_common.model.errors"
]
sys.modules["gcs_client.work.context"] = sys.modules["gcs_common.work.context"]

# Tracebacks and pickles show the documented names, which stay as they are when code moves.
for _name in globals().keys() & __all__:
    globals()[_name].__module__ = __name__
