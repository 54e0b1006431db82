"""The scheduler's durations, in seconds."""

from dataclasses import dataclass, field


def _seconds(default: float, meaning: str) -> float:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class SchedulerSettings:
    """What an operator may tune. Each field's `help` says what it means."""

    assignment_timeout: float = _seconds(
        10.0, "Seconds that a node has to confirm its bundles before the attempt is undone."
    )
    node_backoff: float = _seconds(
        5.0, "Seconds that a node takes no bundles after it fails to confirm. Repeats double it."
    )
    sick_backoff: float = _seconds(
        60.0, "Seconds that a sick node is first avoided. Each repeat lasts four times as long."
    )
    restart_patience: float = _seconds(
        30.0, "Seconds that a job which failed waits for other nodes. Repeats double it."
    )
    loss_window: float = _seconds(
        0.25, "Seconds that a repair waits to see whether the group's other nodes die too."
    )
    repair_deferral: float = _seconds(
        600.0, "Most seconds past repair_timeout that a repair waits for nodes being launched."
    )
    reattach_window: float = _seconds(
        5.0, "Most seconds after a restart that fallbacks and evictions wait for nodes to return."
    )
    search_retry: float = _seconds(
        5.0, "Seconds until an undecided option is searched again, with a larger budget."
    )
    upgrade_cooldown: float = _seconds(
        5.0, "Seconds between one upgrade of a group and the next. Repeats double it."
    )
    starvation_after: float = _seconds(
        5.0, "Seconds that a group waits before capacity is reserved for it."
    )
    hold_timeout: float = _seconds(
        86400.0,
        "Seconds without progress after which a reservation lets others in, and forms anew.",
    )
    max_grace_period: float = _seconds(
        600.0, "Most seconds of notice that an eviction gives, whatever its victim asks for."
    )
    min_runtime: float = _seconds(0.0, "Seconds for which a new placement is safe from eviction.")
    drain_timeout: float = _seconds(
        300.0, "Seconds that groups have to leave a drained node, unless the drain says otherwise."
    )
