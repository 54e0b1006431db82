"""The scheduler: events in, decisions out, with no I/O, clock or thread of its own.

The caller tells a `Scheduler` the time and what has happened, calls `step`, stores the records in
the `Decisions`, and only then sends their assignments. Each part imports only those below it:

    scheduler   the events and reads that the daemon calls
    cycle       the scheduling cycle
    views/      explanations, history, demand and statistics
    lifecycle/  admission, loss, repair and planned moves
    queue/      what waits, and what a change could help
    policy/     order, admission and the choice of victims
    state/      groups, nodes and reservations, and the transitions that change them
    placement/  where bundles fit
    slicing     the budget and the runner of all long work
"""

from gcs.core.scheduler import Decisions, OwnerHolding, Scheduler
from gcs.core.settings import SchedulerSettings
from gcs.core.state.accounts import HALF_LIFE
from gcs.core.state.events import GroupChange
from gcs.core.state.spec import GroupSpec, Phase
from gcs.core.views.event_log import group_runs, node_run

__all__ = [
    "HALF_LIFE",
    "Decisions",
    "GroupChange",
    "GroupSpec",
    "OwnerHolding",
    "Phase",
    "Scheduler",
    "SchedulerSettings",
    "group_runs",
    "node_run",
]
