"""Planned moves: a claim on the next placement, notice to running work, and then the move itself.

Nothing here remembers a request. The reasons for a group to stop follow from its record, so they
may come and go in any order, and `Moves.advance` always finds the same outcome.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from gcs.core import history
from gcs.core.group import Claim, Group, Held, Proposal, Reason
from gcs.core.ledger import Ledger
from gcs.core.node import Node
from gcs.core.placement import Slot
from gcs.core.settings import Settings
from gcs.core.wants import drain_deadline, drained_nodes
from gcs_common.model.quantities import GPU, UNIT
from gcs_common.model.requirements import Bundle
from gcs_protos.v1.group_pb2 import Notice


class Rule(NamedTuple):
    """What a reason to stop does to a group."""

    reason: Reason
    takes_all: bool
    """The group drops any move of its own, and is left with nothing."""


OVERLAPS = (
    Rule(Notice.PAUSE, takes_all=True),
    Rule(Notice.EVICTION, takes_all=True),
    Rule(Notice.DRAIN, takes_all=False),
    Rule(Notice.OVERDUE_REPAIR, takes_all=False),
    Rule(Notice.UPGRADE, takes_all=False),
)
"""When requests overlap, the first that applies decides. They share one notice and one grace
period. Removal needs no row: it gives no notice, and overrides them all."""

_COOLDOWN_DOUBLINGS = 7


class Moves:
    """Makes, keeps up, cancels and completes claims and notices."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def plan(self, group: Group, reason: Reason, proposal: Proposal) -> bool:
        """Claim a next placement; or say that the cluster has changed since it was proposed."""
        nodes = [self._ledger.nodes.get(slot.node_id) for slot in proposal.slots.values()]
        if not all(node and node.usable for node in nodes):
            return False
        if not all(victim.placement for victim in proposal.victims):
            return False
        if not self.stake(group, reason, proposal):
            return False
        self._ledger.save(group)
        for party in (*proposal.victims, group):
            self._ledger.revisit(party)
        return True

    def stake(self, group: Group, reason: Reason, proposal: Proposal) -> bool:
        """Reserve a proposal's capacity, if it is there once the victims and the group leave."""
        node_ids = [slot.node_id for slot in proposal.slots.values()]
        if group.placement and group.stays_in_place(proposal):
            slots = enumerate(group.placement.slots)
            node_ids += [slot.node_id for i, slot in slots if slot and i not in proposal.slots]
        if not all(node_id in self._ledger.nodes for node_id in node_ids):
            return False
        nodes = [self._ledger.nodes[node_id] for node_id in dict.fromkeys(node_ids)]
        claim = Claim(reason, proposal, dict.fromkeys(proposal.victims), nodes)
        if not self._reserve(group, claim):
            return False
        group.claim = claim
        for node in nodes:
            node.claimants[group] = None
        for victim in claim.victims:
            victim.evictor = group
        return True

    def cancel(self, group: Group) -> None:
        """Give up the group's claim, if it has one. Work that has not yet stopped goes on."""
        ledger, claim = self._ledger, group.claim
        if claim is None:
            return
        self._unreserve(claim)
        group.claim = None
        for node in claim.nodes:
            del node.claimants[group]
            ledger.freed[node] = None
        for victim in claim.victims:
            victim.evictor = None
            ledger.freed.update(dict.fromkeys(victim.placement.shares if victim.placement else ()))
            ledger.revisit(victim)
        if claim.reason == Notice.UPGRADE:
            self._cool_down(group)
        ledger.save(group)
        ledger.revisit(group)

    def cancel_on(self, node: Node) -> None:
        """Cancel every move that counts on a node."""
        for group in list(node.claimants):
            self.cancel(group)

    def advance(self, group: Group) -> None:
        """Bring the group's claim and notice up to date, and move it if the time has come."""
        if group.evictor:
            self._update_evictor(group, group.evictor)
        if group.claim and not self._keep_up(group, group.claim):
            self.cancel(group)
        rule = self._deciding_rule(group)
        self._give_notice(group, rule)
        notice, claim, now = group.notice, group.claim, self._ledger.clock.now
        if notice and group.awaited and now < notice.deadline:
            return
        if claim and not claim.victims:
            self._complete(group, claim)
        elif rule and rule.takes_all:
            self._depart(group, None, rule.reason)
        elif rule and rule.reason == Notice.DRAIN and group.placement:
            drained = drained_nodes(self._ledger, group)
            # A node that died under its drain leaves only the claim, which waits for its victims.
            if drained and (not claim or now >= drain_deadline(drained)):
                self.cancel(group)
                self._depart(group, group.placement.on(drained), rule.reason)

    def turning_points(self, group: Group) -> list[float]:
        """The times at which `advance` may have something to do with no event."""
        times = [group.notice.deadline] if group.notice else []
        if drained := drained_nodes(self._ledger, group):
            times += [drain_deadline(drained) - group.policy.grace_period, drain_deadline(drained)]
        return times

    def _update_evictor(self, victim: Group, evictor: Group) -> None:
        """Let the evictor's claim take over whatever the victim no longer holds."""
        assert evictor.claim
        if victim.placement is None:
            del evictor.claim.victims[victim]
            victim.evictor = None
            self._ledger.save(evictor)
        self._ledger.revisit(evictor)

    def _keep_up(self, group: Group, claim: Claim) -> bool:
        """Reserve what has been vacated meanwhile, unless the claim has lost its point."""
        if group.pause_requested or group.evictor or group.removal_cause is not None:
            return False
        whole = group.placement and not group.placement.missing
        if claim.reason == Notice.DRAIN and whole and not drained_nodes(self._ledger, group):
            return False
        self._unreserve(claim)
        return self._reserve(group, claim)

    def _deciding_rule(self, group: Group) -> Rule | None:
        if group.placement is None:
            return None
        claim, now = group.claim, self._ledger.clock.now
        drained = drained_nodes(self._ledger, group)
        reasons = {claim.reason} if claim and _given_up(group, claim.proposal) else set()
        if group.pause_requested:
            reasons.add(Notice.PAUSE)
        if group.evictor:
            reasons.add(Notice.EVICTION)
        # With nowhere to go, work runs on until only its grace period is left.
        if drained and (reasons or now >= drain_deadline(drained) - group.policy.grace_period):
            reasons.add(Notice.DRAIN)
        return next((rule for rule in OVERLAPS if rule.reason in reasons), None)

    def _give_notice(self, group: Group, rule: Rule | None) -> None:
        ledger, old, notice = self._ledger, group.notice, None
        nodes = group.placement.shares if group.placement else {}
        if rule is None:
            group.awaited = None
        else:
            if old is None:
                group.last_notice_id += 1
                group.awaited = set(nodes)
            start = old.start_time if old else ledger.clock.now
            deadline = start + group.policy.grace_period
            if drained := drained_nodes(ledger, group):
                deadline = min(deadline, drain_deadline(drained))
            notice = Notice(
                notice_id=group.last_notice_id,
                reason=rule.reason,
                deadline=deadline,
                start_time=start,
            )
        if notice != old:
            group.notice = notice
            ledger.tell(group, nodes)
            ledger.save(group)

    def _complete(self, group: Group, claim: Claim) -> None:
        self.cancel(group)
        if group.placement and _given_up(group, claim.proposal):
            self._depart(group, _indexes_given_up(group, claim.proposal), claim.reason)
        assigned = self._ledger.assign(group, claim.proposal, claimed=True)
        assert assigned, "the claim had reserved all that its own bundles did not cover"

    def _depart(self, group: Group, indexes: list[int] | None, reason: Reason) -> None:
        """Take bundles from a group whose work has stopped. The rest are no longer under notice."""
        group.notice = group.awaited = None
        group.displaced = True
        if not group.divisible:
            indexes = None
        if group.unconfirmed and group.placement and indexes is not None:
            indexes = list({*indexes, *attempted(group)})
        drained = drained_nodes(self._ledger, group)
        history.released(group, self._ledger.clock.now, indexes, reason, drained)
        self._ledger.release(group, indexes)
        self._ledger.tell(group, group.placement.shares if group.placement else ())
        self._ledger.revisit(group)

    def _cool_down(self, group: Group) -> None:
        settings, now = self._ledger.settings, self._ledger.clock.now
        if now > group.next_upgrade_time + cooldown(settings, _COOLDOWN_DOUBLINGS):
            group.recent_upgrades = 0
        group.next_upgrade_time = now + cooldown(settings, group.recent_upgrades)
        group.recent_upgrades += 1

    def _reserve(self, group: Group, claim: Claim) -> bool:
        proposal = claim.proposal
        bundles = group.requirements.options[proposal.option_index].bundles
        needed = [(bundles[index], slot) for index, slot in proposal.slots.items()]
        leaving = _given_up(group, proposal)
        for victim in claim.victims:
            leaving += victim.held()
        reserved = _shortfall(needed, leaving)
        if not self._ledger.cluster.take(
            list(reserved.values()), list(reserved), even_unusable=True
        ):
            return False
        claim.reserved = reserved
        return True

    def _unreserve(self, claim: Claim) -> None:
        self._ledger.cluster.release(list(claim.reserved.values()), list(claim.reserved))
        claim.reserved = {}


def cooldown(settings: Settings, recent_upgrades: int) -> float:
    """How long a group stays put after an upgrade that closely follows so many others."""
    return settings.upgrade_cooldown * (1 << min(recent_upgrades, _COOLDOWN_DOUBLINGS))


def attempted(group: Group) -> list[int]:
    """The indexes of the bundles that a PREPARED group was last assigned."""
    assert group.placement
    return [index for index, epoch in enumerate(group.placement.epochs) if epoch == group.epoch]


def _indexes_given_up(group: Group, proposal: Proposal) -> list[int] | None:
    """The bundles that a group would leave for a proposal, or None for all of them."""
    if group.placement and group.stays_in_place(proposal):
        return [index for index in proposal.slots if group.placement.slots[index]]
    return None


def _given_up(group: Group, proposal: Proposal) -> Held:
    return group.placement.held(_indexes_given_up(group, proposal)) if group.placement else []


def _shortfall(needed: Held, leaving: Held) -> dict[Slot, Bundle]:
    """What `needed` asks of each node and each device beyond what `leaving` holds there."""
    amounts: defaultdict[Slot, Counter[str]] = defaultdict(Counter)
    for held, sign in ((needed, 1), (leaving, -1)):
        for bundle, slot in held:
            for name, units in bundle.resources:
                if name != GPU:
                    amounts[Slot(slot.node_id)][name] += sign * units
                for device in slot.devices if name == GPU else ():
                    amounts[Slot(slot.node_id, (device,))][GPU] += sign * min(units, UNIT)
    return {
        slot: Bundle(tuple(sorted(short.items())))
        for slot, net in amounts.items()
        if (short := +net)
    }
