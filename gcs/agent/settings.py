"""What the owner of a node may decide about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class NodeSettings:
    """The settings of one agent. The defaults offer the whole machine."""

    resources: Mapping[str, float] = field(default_factory=dict)
    """Offered as given, in place of whatever is detected under the same name."""
    labels: Mapping[str, str] = field(default_factory=dict)
    detect: bool = True
    """Whether to look for CPUs, memory and GPUs."""
    listen: str | None = None
    """Where to take tasks. Default: a free port on the interface that reaches the daemon."""
    advertise: str | None = None
    """Where clients are told to send tasks, if that is not where the agent listens."""
    instance_id: str = ""
    node_type: str = ""
    drain_deadline: float = 30.0
    """Seconds that groups have to leave when the agent is drained."""
    notice_command: str | None = None
    """A shell command that succeeds when the machine is about to go, and prints the deadline."""
    name: str = ""
    """Default: the host's, with a number for each further agent there."""
    health_check: str | None = None
    """A shell command that fails while the node should take no work."""
    health_interval: float = 30.0
