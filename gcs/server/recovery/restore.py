"""Loads a backup into an empty store, past every number that its cluster can have used since."""

import time
from collections import defaultdict
from datetime import UTC, datetime

from gcs.server.auth.returning import returning_token
from gcs.server.engine.state import REVISIONS_PER_TERM
from gcs.store import Store, Table
from gcs.store.migrations import migrate
from gcs_common.model.errors import FailedPrecondition
from gcs_protos.v1.backup_service_pb2 import TakeBackupResponse as Backup
from gcs_protos.v1.group_pb2 import PlacementGroupTableData
from gcs_protos.v1.storage_pb2 import ClusterIdentity

# A backup cannot say how many terms followed it, or whether it was restored before. But terms begin
# far less often than this, so a count taken from the clock is above them all.
_TERMS_PER_SECOND = 10
_ORIGIN = datetime(2025, 1, 1, tzinfo=UTC).timestamp()


def restore(backup: Backup, store: Store) -> None:
    """Write all of a backup or none of it. Tokens are left out: some may have been revoked."""
    _check_empty(store)
    store.claim()
    _check_empty(store)
    by_clock = int((max(time.time(), backup.time) - _ORIGIN) * _TERMS_PER_SECOND)
    term = store.begin_term(max(by_clock, backup.term + 1))

    rows = defaultdict(list)
    for row in backup.records:
        rows[row.table].append((row.key, row.record))
    tables = migrate(backup.format_version, rows.__getitem__)
    identity = ClusterIdentity.FromString(tables[Table.CLUSTER][0])
    identity.restored_term = term
    tables[Table.CLUSTER][0] = identity.SerializeToString()
    tables[Table.TOKENS] = returning_token()
    _advance(tables[Table.GROUPS], term * REVISIONS_PER_TERM)
    store.commit({table: tables[table] for table in Table})


def _check_empty(store: Store) -> None:
    if any(map(store.read, Table)):
        raise FailedPrecondition(
            f"a cluster is already stored in {store}, and a restore never overwrites one. "
            "Choose a new --data-dir, or an empty database for --store"
        )


def _advance(groups: dict[int, bytes], floor: int) -> None:
    """Raise each group's numbers. Bundles keep their epochs, so that their work goes on."""
    for key, record in groups.items():
        group = PlacementGroupTableData.FromString(record)
        group.revision = group.epoch = group.last_notice_id = floor
        if group.state == PlacementGroupTableData.PREPARED:
            # The attempt ended long ago. Its nodes take up whatever they lack when they attach.
            group.state = PlacementGroupTableData.CREATED
        groups[key] = group.SerializeToString()
