"""Why a group has the option it has, or none, as data that prints as sentences."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from gcs_client.snapshots import FrozenDict
from gcs_common.model.text import short, some
from gcs_protos.v1 import explanation_pb2

_NODES_NAMED = 5
_VERDICTS = {
    "ACTIVE": "is active",
    "FITS_NOW": "fits now",
    "FITS_LATER": "fits once other groups leave",
    "OVER_QUOTA": "is not allowed by quota now",
    "INFEASIBLE": "fits no present set of nodes",
    "UNDECIDED": "is undecided: the search ran out of steps",
}


@dataclass(frozen=True)
class OptionExplanation:
    """What stands between a group and one option; see `gcs.v1.OptionExplanation`."""

    option_index: int
    name: str
    verdict: str
    """`ACTIVE`, `FITS_NOW`, `FITS_LATER`, `OVER_QUOTA`, `INFEASIBLE` or `UNDECIDED`."""
    rejected_nodes: Mapping[str, int]
    nearest_miss: str
    suggestions: tuple[str, ...]
    allowed_in: float
    passed_over: str
    notes: tuple[str, ...]

    @property
    def details(self) -> list[str]:
        """The reasons for the verdict, as sentences."""
        by_count = sorted(self.rejected_nodes.items(), key=lambda entry: (-entry[1], entry[0]))
        rejected = "; ".join(f"{cause} ({count:,})" for cause, count in by_count)
        facts = [
            "It " * self.nearest_miss.startswith("needs") + self.nearest_miss,
            rejected and f"Nodes rejected: {rejected}",
            *self.suggestions,
            f"It is allowed in {self.allowed_in:.0f} s" if self.allowed_in else "",
            self.passed_over and f"Passed over at placement: {self.passed_over}",
            *self.notes,
        ]
        return [_sentence(fact) for fact in facts if fact]

    def __str__(self) -> str:
        named = f" ({self.name})" if self.name else ""
        verdict = f"Option {self.option_index}{named} {_VERDICTS.get(self.verdict, self.verdict)}."
        return "\n  ".join([verdict, *self.details])


@dataclass(frozen=True)
class Explanation:
    """Every option of a group, and its place in the queue; see `gcs.v1.Explanation`."""

    summary: str
    """Where the group stands."""
    options: tuple[OptionExplanation, ...]
    ahead_count: int
    """How many waiting groups go before it."""
    ahead: tuple[str, ...]
    """The names of the first few of those in its namespace."""
    place_in_queue: int | None = None
    """Its place in the queue, counted from 1, or None if it asks for nothing."""
    reserved_node_ids: tuple[str, ...] = ()
    """Where capacity is kept for it."""
    in_the_way_count: int = 0
    """How many groups must leave before it can start."""
    in_the_way: tuple[str, ...] = ()
    """The names of the first few of those in its namespace."""
    latest_start_in: float | None = None
    """Seconds until it starts at the latest, unless others are placed there first. None unless all
    that is in its way has a known end."""
    notes: tuple[str, ...] = ()
    """Who is in its way and when it starts, as sentences."""

    @classmethod
    def from_proto(cls, given: explanation_pb2.Explanation) -> Self:
        """Convert the daemon's answer."""
        options = tuple(
            OptionExplanation(
                option.option_index,
                option.name,
                option.Verdict.Name(option.verdict),
                FrozenDict(option.rejected_nodes),
                option.nearest_miss,
                tuple(option.suggestions),
                option.allowed_in,
                option.passed_over,
                tuple(option.notes),
            )
            for option in given.options
        )
        return cls(
            given.summary,
            options,
            given.ahead_count,
            tuple(given.ahead),
            given.ahead_count + 1 if given.queued else None,
            tuple(given.reserved_node_ids),
            given.in_the_way_count,
            tuple(given.in_the_way),
            given.latest_start_in if given.HasField("latest_start_in") else None,
            tuple(given.notes),
        )

    @property
    def queue(self) -> str:
        """Its place in the queue and who is ahead, as a sentence, or an empty string."""
        if not self.ahead_count:
            waits = self.place_in_queue and all(o.verdict != "FITS_NOW" for o in self.options)
            return "Place in the queue: 1." if waits else ""
        others = self.ahead_count - len(self.ahead)
        unnamed = [f"{others:,} {'more' if self.ahead else 'elsewhere'}"] if others else []
        ahead = ", ".join([*self.ahead, *unnamed])
        return f"Place in the queue: {self.ahead_count + 1:,}, behind {ahead}."

    @property
    def details(self) -> list[str]:
        """What is known of its wait, as sentences."""
        reserved = some([short(node_id) for node_id in self.reserved_node_ids], _NODES_NAMED)
        facts = [self.queue, reserved and f"Reserved nodes: {reserved}.", *self.notes]
        return list(filter(None, facts))

    def __str__(self) -> str:
        lines = [_sentence(self.summary), *map(str, self.options), *self.details]
        return "\n".join(lines)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")
