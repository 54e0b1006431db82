"""Every setting of the daemon. Each field is also a flag, and a `GCS_*` variable."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gcs import core
from gcs_common.model import limits
from gcs_common.model.errors import InvalidArgument
from gcs_common.transport.trust import DEFAULT_PORT, Address


def _setting(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Settings(core.SchedulerSettings):
    """The scheduler's settings, and those of the daemon around it."""

    listen: str = _setting(
        f"127.0.0.1:{DEFAULT_PORT}",
        "host:port to serve on; port 0 picks one. http://host:port is plaintext, on loopback only.",
    )
    data_dir: Path | None = _setting(
        None, "Where to keep the database and credentials. Default: ~/.local/share/gcs-placement."
    )
    store: str | None = _setting(
        None,
        "A postgresql:// URL. Daemons that share one elect a leader. Default: SQLite in data_dir.",
    )
    leader_timeout: float = _setting(
        3.0, "Seconds of silence towards PostgreSQL after which a leader is replaced."
    )
    local: bool = _setting(
        True, "Be the daemon that this user's programs find when they are given no address."
    )
    tls_cert: Path | None = _setting(
        None, "A PEM certificate chain of your own, shown to clients that connect by host name."
    )
    tls_key: Path | None = _setting(None, "The PEM key of that certificate.")
    dashboard: bool = _setting(True, "Offer the dashboard. It costs nothing until it is opened.")
    dashboard_listen: str = _setting(
        "127.0.0.1:0", "The dashboard's host:port, on loopback. If it is taken, a free one is used."
    )
    metrics_listen: str | None = _setting(
        None, "Also serve Prometheus metrics on this host:port, with TLS and to token holders."
    )
    ray_listen: str | None = _setting(
        None,
        "Also serve Ray's autoscaler protocol: on http://127.0.0.1:port, or with tls_cert on any "
        "host:port.",
    )
    ray_patience: float = _setting(
        120.0, "Seconds for which Ray's autoscaler may do nothing about an option."
    )
    certificate_lifetime: float = _setting(
        90 * 86400.0, "Seconds that the daemon's and agents' certificates last. They renew early."
    )
    node_timeout: float = _setting(15.0, "Seconds of silence after which a node is dead.")
    partition_timeout: float = _setting(
        300.0, "Seconds of silence after which a node is dead even if its peers are silent too."
    )
    lease_grace: float = _setting(
        15.0, "Seconds for which a lease outlives a connection that has closed."
    )
    lease_silence: float = _setting(
        600.0, "Seconds for which a lease outlives a client that does not answer."
    )
    busy_poll: float = _setting(
        0.0005,
        "Seconds for which the daemon polls after a change. 0 saves that CPU, and slows calls.",
    )
    retention: float = _setting(
        3600.0, "Seconds for which removed groups and dead nodes can be read, up to 16 MiB each."
    )
    run_retention: float = _setting(
        7 * 86400.0, "Seconds for which the output of a job that has ended is kept."
    )
    job_retention: float = _setting(
        30 * 86400.0,
        "Seconds for which the record and the workdir of a job are kept after its end.",
    )
    spool_limit: int = _setting(
        10 << 30, "Bytes of disk for jobs' output and workdirs. They take at most half of its room."
    )
    event_log_limit: int = _setting(
        64 << 20, "Bytes of the store for the log of events. The oldest are dropped."
    )
    outcome_retention: float = _setting(
        300.0, "Seconds for which a write's request_id is remembered."
    )
    watch_window: int = _setting(16 << 20, "Bytes of recent changes from which watches can resume.")
    backlog_limit: int = _setting(
        512 << 20, "Bytes that open calls may hold, and again that unread replies may."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.type in (float, "float"):
                limits.check_seconds(getattr(self, setting.name), setting.name)
        timeouts = ("node_timeout", "assignment_timeout", "hold_timeout")
        for name in (*timeouts, "lease_silence", "certificate_lifetime"):
            if not getattr(self, name):
                raise InvalidArgument(f"{name}: must be above 0")
        if not 1 <= self.leader_timeout <= 3600:
            raise InvalidArgument("leader_timeout: must be from 1 to 3600 seconds")
        if self.outcome_retention <= limits.RETRY_SECONDS:
            raise InvalidArgument(
                f"outcome_retention: must be above {limits.RETRY_SECONDS} seconds, "
                "for which clients repeat a write"
            )
        self._check_sizes_and_ports()

    def _check_sizes_and_ports(self) -> None:
        if self.watch_window < 0:
            raise InvalidArgument("watch_window: may not be negative")
        for name in ("backlog_limit", "event_log_limit", "spool_limit"):
            if getattr(self, name) < 1 << 20:
                raise InvalidArgument(f"{name}: must be at least {1 << 20} bytes")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidArgument("tls_cert and tls_key: give both or neither")
        if not Address.parse(self.dashboard_listen, "dashboard_listen").is_loopback:
            raise InvalidArgument(
                "dashboard_listen: must be on loopback, as in 127.0.0.1:7421. On another machine, "
                "`gcs dashboard` shows it"
            )
        ray_address = self.ray_listen and Address.parse(self.ray_listen, "ray_listen")
        if ray_address and not (ray_address.plaintext or self.tls_cert):
            raise InvalidArgument(
                "ray_listen: needs tls_cert, or else must be plaintext on loopback, as in "
                "http://127.0.0.1:6379"
            )
