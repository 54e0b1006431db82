"""Reads from a group's record where work can be sent, and what it is to be told there."""

import site
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from gcs_common.transport.trust import Token
from gcs_common.work.agents import SharedConnection, agent_target
from gcs_protos.v1.group_pb2 import NodeEndpoint, PlacementGroupTableData
from gcs_protos.v1.work_pb2 import BundleClaim, Folder, Roster, Setting

ANSWER_SECONDS = 2.0
"""How long the daemon's news and a node's answer about the same event may be apart."""
UNREACHABLE_SECONDS = 30.0
"""How long work waits for a node that the daemon calls alive, which is longer than it can err."""
NO_AGENTS = "the group's nodes are simulated or belong to Ray, and run no tasks"


@dataclass
class NodeBundles:
    """A node, and some of the group's bundles on it."""

    endpoint: NodeEndpoint
    claims: list[BundleClaim] = field(default_factory=list)

    def connect(self, token: Token) -> SharedConnection:
        """A connection to the node's agent."""
        return SharedConnection(agent_target(token, self.endpoint.agent_id, self.endpoint.address))

    def is_held(self, record: PlacementGroupTableData) -> bool:
        """Whether all of these bundles still stand."""
        grants, bundles = record.grants, record.bundles
        return all(
            claim.bundle_index < len(bundles)
            and bundles[claim.bundle_index].node_id == self.endpoint.node_id
            and grants[claim.bundle_index].epoch == claim.epoch
            for claim in self.claims
        )


def bundles_by_node(
    record: PlacementGroupTableData, indexes: Collection[int]
) -> dict[str, NodeBundles]:
    """The nodes of these bundles, by id and in order. Lost bundles are left out."""
    endpoints = {endpoint.node_id: endpoint for endpoint in record.endpoints}
    nodes: dict[str, NodeBundles] = {}
    for index in indexes:
        if node_id := record.bundles[index].node_id:
            claim = BundleClaim(bundle_index=index, epoch=record.grants[index].epoch)
            nodes.setdefault(node_id, NodeBundles(endpoints[node_id])).claims.append(claim)
    return nodes


def setting_of(
    record: PlacementGroupTableData, token: Token, scope: str, node_ids: Sequence[str]
) -> Setting:
    """What to tell processes, whose barrier has a rank on each of these nodes."""
    option = record.scheduling_strategy[record.active_option_index]
    host = next((e for e in record.endpoints if e.node_id == node_ids[0]), NodeEndpoint())
    folders = _own_folders()
    return Setting(
        group_name=record.name,
        option_name=option.name,
        option_metadata=option.metadata,
        python_version="{}.{}".format(*sys.version_info),
        python_path=folders,
        edit_time=_edit_time(folders),
        roster=Roster(
            scope=scope,
            node_ids=node_ids,
            address=host.address,
            agent_id=host.agent_id,
            token=token.reveal(),
        ),
    )


def current_folder() -> Folder:
    """This process's working directory, for nodes that have it too."""
    with suppress(OSError, ValueError):
        return Folder(path=str(Path.cwd()))
    return Folder()


def _own_folders() -> list[str]:
    """The program's own folders on `sys.path`. Another environment's packages would not mix."""
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    installed.append(str(Path(sys.base_prefix, sys.platlibdir)))
    paths = []
    for entry in sys.path:
        with suppress(OSError, TypeError):
            path = Path(entry).absolute()
            if str(path).isprintable() and not any(map(path.is_relative_to, installed)):
                paths.append(str(path))
    return list(dict.fromkeys(paths))


def _edit_time(folders: Collection[str]) -> float:
    """When a module that was imported from these folders was last changed."""
    latest = 0.0
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError, KeyError, OSError, TypeError):
            # Plain access would make a lazy module load itself.
            file = ModuleType.__getattribute__(module, "__dict__")["__file__"]
            if file.rpartition("/" + name.replace(".", "/"))[0] in folders:
                latest = max(latest, Path(file).stat().st_mtime)
    return latest
