"""What one group is charged."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from gcs.core.placement import Candidate, Slot
from gcs.core.state.node import NodeInfo
from gcs_common.model.labels import ACCELERATOR_TYPE
from gcs_common.model.quantities import GPU, MEMORY, UNIT
from gcs_common.model.quotas import MODEL_PREFIX, is_model
from gcs_common.model.requirements import Bundle

Charge: TypeAlias = tuple[tuple[str, int], ...]
"""Units of each resource, and again of each GPU model."""

_CPU = 1000 * 2**30 // UNIT
_WEIGHTS = {GPU: 1000 * _CPU, MEMORY: 1}


class Booking(NamedTuple):
    """What a group stands at in its team's account."""

    held: Charge = ()
    committed: Charge = ()
    """The more of what it holds, and of what it will hold after its planned move."""
    leaving: bool = False
    """It is being evicted."""
    stopping: bool = False
    """It has had notice of a pause or of its time limit."""

    @property
    def work(self) -> int:
        """The size of the work that evicting it would stop."""
        return 0 if self.stopping else size_of(self.held)


UNBOOKED = Booking()


def charge_of(held: Iterable[tuple[Bundle, Slot]], nodes: Mapping[str, NodeInfo]) -> Charge:
    """What some bundles are charged. GPUs are charged to the model of the node that they are on."""
    totals: dict[str, int] = {}
    for bundle, slot in held:
        for name, units in bundle.resources:
            totals[name] = totals.get(name, 0) + units
            if name == GPU and (node := nodes.get(slot.node_id)) and node.model_key:
                totals[node.model_key] = totals.get(node.model_key, 0) + units
    return _shared(tuple(totals.items()))


def plus(amounts: Mapping[str, int], *charges: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Some amounts with more added. Counters do this too, at several times the cost."""
    total = dict(amounts)
    for charge in charges:
        for key, units in charge:
            total[key] = total.get(key, 0) + units
    return total


def minus(amounts: Mapping[str, int], less: Mapping[str, int]) -> dict[str, int]:
    """What is left of some amounts, where anything is."""
    return {key: left for key, units in amounts.items() if (left := units - less.get(key, 0)) > 0}


def least_charge(candidate: Candidate) -> Charge:
    """What a candidate is charged wherever it goes. A model counts if its selector says so."""
    bundles = candidate.missing()
    return _least_for_one(bundles[0]) if len(bundles) == 1 else _least(Counter(bundles))


@lru_cache(maxsize=4096)
def _least_for_one(bundle: Bundle) -> Charge:
    return _least({bundle: 1})


def _least(counts: Mapping[Bundle, int]) -> Charge:
    totals: dict[str, int] = {}
    for bundle, count in counts.items():
        named = [t.values for t in bundle.selector if t.key == ACCELERATOR_TYPE and not t.negated]
        models = [MODEL_PREFIX + min(values) for values in named if len(values) == 1]
        for name, units in bundle.resources:
            for key in (name, *models[:1]) if name == GPU else (name,):
                totals[key] = totals.get(key, 0) + units * count
    return tuple(totals.items())


@lru_cache(maxsize=4096)
def size_of(charge: Charge) -> int:
    """One number for some work, in which a GPU counts as 1,000 CPUs, and a CPU as 1,000 GiB."""
    return sum(units * _WEIGHTS.get(key, _CPU) for key, units in charge if not is_model(key))


@lru_cache(maxsize=4096)
def _shared(charge: Charge) -> Charge:
    """Groups that are charged the same keep one copy of it."""
    return charge
