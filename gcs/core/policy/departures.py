"""Finds the groups that would have to leave for a candidate to fit.

Eviction and reservations ask the same question, with different groups and prices. The level of the
answer is exact. Its cost is the least where few groups are involved; among many it is the least
that a greedy choice of nodes finds, and no group in it could be spared.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import attrgetter, le, lt
from typing import Any, NamedTuple

from gcs.core.placement import Candidate, NoFit, Slot, Undecided
from gcs.core.placement.node import RELEASE, TAKE, NodeCapacity, amount
from gcs.core.placement.vacancy import Vacancy
from gcs.core.slicing import Budget, Sliced
from gcs.core.state.cluster import ClusterState
from gcs.core.state.group import Leaver
from gcs.core.state.placement import Held
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import Bundle

_EXACT_LEAVERS = 32
_EXACT_STEPS = 20_000
"""The most groups, and the most steps, for which every subset is considered."""

_cost = attrgetter("cost")


class Departures(NamedTuple):
    """Where a candidate's missing bundles would go, once some groups had left."""

    candidate: Candidate
    slots: dict[int, Slot]
    leavers: list[Leaver]

    @property
    def cost(self) -> int:
        """What all of them cost."""
        return sum(map(_cost, self.leavers))


def cheapest_departures(
    state: ClusterState,
    candidates: Iterable[Candidate],
    leavers: Callable[[], Iterable[Leaver]],
    permits: Callable[[list[Leaver]], bool] | None = None,
    *,
    exact: bool = False,
) -> Sliced[Departures | NoFit | Undecided]:
    """At the lowest level that will do, make room for the first candidate at the least cost.

    `leavers` gives those that may leave, in order of level and then of cost. `permits` says
    whether some of them may all leave together.
    """
    best: tuple[_Search, Departures] | None = None
    undecided = False
    for candidate in candidates:
        if isinstance((yield from candidate.search(state.capacity, empty=True)), NoFit):
            continue
        search = _Search(state, candidate, permits)
        allowed = _up_to(best[0].level, leavers(), lt) if best else leavers()
        found = yield from search.first_fit(allowed)
        if found and not search.permits(found.leavers):
            allowed = _up_to(best[0].level, leavers(), lt) if best else leavers()
            found = yield from search.first_permitted(allowed)
        if found:
            best = search, found
        undecided |= search.vacancy.undecided
    if best is None:
        return Undecided() if undecided else NoFit()
    search, found = best
    return (yield from search.improve(found, _up_to(search.level, leavers(), le), exact))


def _up_to(
    level: tuple[float, ...], leavers: Iterable[Leaver], within: Callable[[Any, Any], bool]
) -> Iterator[Leaver]:
    return takewhile(lambda leaver: within(leaver.level, level), leavers)


def make_room(
    node: NodeCapacity,
    residents: Sequence[tuple[Leaver, Held]],
    is_enough: Callable[[NodeCapacity], bool],
) -> tuple[list[Leaver], NodeCapacity] | None:
    """Few and early residents without which a node has enough room, and the node without them."""
    chosen, after, upcoming = [], node, iter(residents)
    while not is_enough(after):
        if (resident := next(upcoming, None)) is None:
            return None
        chosen.append(resident)
        after = after.changed_by(resident[1], RELEASE)
    for resident in chosen[-2::-1]:
        if is_enough(with_it := after.changed_by(resident[1], TAKE)):
            chosen.remove(resident)
            after = with_it
    leavers = [leaver for leaver, _ in chosen]
    if len(leavers) > 1:
        level, cost = max(leaver.level for leaver in leavers), sum(map(_cost, leavers))
        for leaver, held in upcoming:
            is_cheaper = leaver.level <= level and leaver.cost < cost
            if is_cheaper and is_enough(alone := node.changed_by(held, RELEASE)):
                return [leaver], alone
    return leavers, after


def _held(state: ClusterState, leaver: Leaver) -> Held:
    if not leaver.claim:
        return leaver.group.held()
    reservation = state.reservations.of(leaver.group)
    return reservation.taken if reservation else []


class _Search:
    """The search for one candidate."""

    def __init__(
        self,
        state: ClusterState,
        candidate: Candidate,
        permits: Callable[[list[Leaver]], bool] | None,
    ) -> None:
        self.permits, self._is_bounded = permits or (lambda _: True), permits is not None
        # Not a method: in a cycle, each search's tables would wait for a long garbage collection.
        self._held, self._candidate = partial(_held, state), candidate
        self._budget = Budget()
        self.vacancy: Vacancy[Leaver] = Vacancy(state.capacity, candidate, self._held, self._budget)
        self.level: tuple[float, ...] = ()
        self._took_first = False

    def first_fit(self, leavers: Iterable[Leaver]) -> Sliced[Departures | None]:
        """Make room with the shortest run of some leavers, from the first, and note its level."""
        vacancy, run = self.vacancy, list[Leaver]()
        yield from vacancy.leave_only(())
        if found := (yield from self._place()):
            self.level, self._took_first = (), True
            return found
        too_few = try_at = 0
        for leaver in leavers:
            if leaver not in vacancy.leaving and vacancy.is_of_use(leaver):
                run.append(leaver)
                vacancy.leave(leaver)
                if not vacancy.may_fit():
                    too_few = len(run)
                elif len(run) >= try_at:
                    if found := (yield from self._place()):
                        break
                    too_few, try_at = len(run), 2 * len(run)
            if self._budget.spend(1):
                yield
        if not (found or (too_few < len(run) and (found := (yield from self._place())))):
            return None
        enough = len(run)
        while enough - too_few > 1:
            yield from vacancy.leave_only(run[: (middle := (too_few + enough) // 2)])
            if fewer := (yield from self._place()):
                found, enough = fewer, middle
            else:
                too_few = middle
        self.level, self._took_first = run[enough - 1].level, enough == 1
        return found

    def improve(
        self, found: Departures, leavers: Iterable[Leaver], exact: bool
    ) -> Sliced[Departures]:
        """Lower the cost of what `first_fit` found, among the leavers up to its level."""
        if self._took_first:
            return found
        useful = yield from self._useful(leavers)
        by_price = yield from self._by_price(useful)
        if (other := (yield from self.first_fit(by_price))) and other.cost <= found.cost:
            found = other
        found = yield from self._spare(found)
        limit = found.cost
        cheaper = [leaver for leaver in useful if leaver.cost < limit]
        if exact and len(cheaper) <= _EXACT_LEAVERS:
            found = (yield from self._branch_and_bound(found, cheaper[::-1])) or found
        return found

    def first_permitted(self, leavers: Iterable[Leaver]) -> Sliced[Departures | None]:
        """Make room with leavers that may all go together, where the first to do may not."""
        useful = yield from self._useful(leavers)
        found = yield from self.first_fit((yield from self._by_price(useful)))
        if found is None and len(useful) <= _EXACT_LEAVERS:
            found = yield from self._branch_and_bound(None, useful[::-1])
        if found:
            self.level = max((leaver.level for leaver in found.leavers), default=())
            self._took_first = False
        return found

    def _useful(self, leavers: Iterable[Leaver]) -> Sliced[list[Leaver]]:
        useful: list[Leaver] = []
        for leaver in leavers:
            if self.vacancy.is_of_use(leaver):
                useful.append(leaver)
            if self._budget.spend(1):
                yield
        return sorted(useful, key=_cost)

    def _place(self) -> Sliced[Departures | None]:
        if (found := (yield from self.vacancy.search())) is None:
            return None
        slots = self._candidate.new_slots(found)
        used = {slot.node_id for slot in slots.values()}
        in_the_way = [x for x, held in self.vacancy.leaving.items() if not used.isdisjoint(held)]
        return Departures(self._candidate, slots, in_the_way)

    def _by_price(self, leavers: list[Leaver]) -> Sliced[Iterator[Leaver]]:
        """Order leavers by what it costs, on their node, to make room for one more bundle."""
        vacancy = self.vacancy
        yield from vacancy.leave_only(())
        residents: defaultdict[str, list[tuple[Leaver, Held]]] = defaultdict(list)
        for leaver in leavers:
            for node_id, held in vacancy.by_node(leaver).items():
                residents[node_id].append((leaver, held))
            if self._budget.spend(1):
                yield
        offers: list[tuple[int, list[Leaver]]] = []
        for bundle, lacking in vacancy.lacking().items():
            for node_id, here in residents.items():
                offers += self._offers(vacancy.node(node_id), here, bundle, lacking)
                if self._budget.spend(4 * len(here)):
                    yield
        offers.sort(key=lambda offer: offer[0])
        return self._permitted(chosen for _, chosen in offers)

    def _permitted(self, offers: Iterable[list[Leaver]]) -> Iterator[Leaver]:
        taken: dict[Leaver, None] = {}
        for offer in offers:
            if not self._is_bounded or self.permits(list(taken | dict.fromkeys(offer))):
                taken |= dict.fromkeys(offer)
                yield from offer

    def _offers(
        self, node: NodeCapacity, here: list[tuple[Leaver, Held]], bundle: Bundle, lacking: int
    ) -> Iterator[tuple[int, list[Leaver]]]:
        copies, price = self.vacancy.copies, 0
        first = had = copies(node, bundle)

        def has_more(after: NodeCapacity) -> bool:
            return copies(after, bundle) > had

        while had - first < lacking and (made := make_room(node, here, has_more)):
            chosen, node = made
            # A gang that leaves makes room on its other nodes too.
            cost = sum(x.cost // min(lacking, max(1, len(x.group.nodes))) for x in chosen)
            gained = copies(node, bundle) - had
            price, had = max(price, cost // min(gained, lacking)), had + gained
            yield price, chosen
            here = [resident for resident in here if resident[0] not in chosen]

    def _spare(self, best: Departures) -> Sliced[Departures]:
        """Try to do without each leaver in turn, the costliest first."""
        vacancy, needed = self.vacancy, set[Hashable]()
        yield from vacancy.leave_only(best.leavers)
        for leaver in sorted(best.leavers, key=_cost, reverse=True):
            # Sparing one that holds the same as one that is needed would do no better.
            if leaver in vacancy.leaving and (shape := self._shape(leaver)) not in needed:
                vacancy.stay(leaver)
                if fewer := (yield from self._place()):
                    best = fewer
                    yield from vacancy.leave_only(best.leavers)
                else:
                    vacancy.leave(leaver)
                    needed.add(shape)
        return best

    def _branch_and_bound(
        self, best: Departures | None, leavers: list[Leaver]
    ) -> Sliced[Departures | None]:
        """Consider each subset of some leavers, which are given costliest first."""
        vacancy, give_up_at = self.vacancy, self._budget.spent + _EXACT_STEPS
        shapes = [self._shape(leaver) for leaver in leavers]

        def visit(at: int, cost: int, fit: Departures, going: frozenset[Hashable]) -> Sliced[None]:
            """Those before `at` are decided, and `fit` is a placement if all of the rest leave."""
            nonlocal best
            if (not best or fit.cost < best.cost) and self.permits(fit.leavers):
                best = fit
            if (
                at == len(leavers)
                or (best and cost >= best.cost)
                or self._budget.spent > give_up_at
            ):
                return
            leaver = leavers[at]
            if shapes[at] not in going:  # Or else a costlier twin could stay in its place.
                vacancy.stay(leaver)
                if without := (yield from self._place()) if leaver in fit.leavers else fit:
                    yield from visit(at + 1, cost, without, going)
                vacancy.leave(leaver)
            yield from visit(at + 1, cost + leaver.cost, fit, going | {shapes[at]})

        yield from vacancy.leave_only(leavers)
        greedy = best
        if fit := (yield from self._place()):
            yield from visit(0, 0, fit, frozenset())
        return best if best is greedy or not best else (yield from self._spare(best))

    def _shape(self, leaver: Leaver) -> Hashable:
        """What a leaver holds on each node. Which GPUs they are matters only for fractions."""
        return leaver.group.spec.namespace, *(
            (slot.node_id, bundle.resources, slot.devices if amount(bundle, GPU) < UNIT else ())
            for bundle, slot in self._held(leaver)
        )
