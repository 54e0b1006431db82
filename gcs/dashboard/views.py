"""The data of each screen, filtered and paged so that it stays small in any cluster."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from gcs.dashboard import autoscalers, events, groups, jobs, nodes, teams
from gcs.dashboard.mirror import Mirror
from gcs.dashboard.nodes import Fleet
from gcs.dashboard.query import Json, Query
from gcs.dashboard.reads import Reads
from gcs.listing import groups as group_listing
from gcs.listing import jobs as job_listing
from gcs.listing import nodes as node_listing
from gcs.listing.groups import Standing
from gcs.listing.teams import guaranteed
from gcs_client import Api, JobRecord
from gcs_common.model.errors import InvalidArgument, NotFound, PermissionDenied, quote
from gcs_common.model.quantities import CPU, GPU, MEMORY

_GLANCE_GROUPS = 10
_GLANCE_EVENTS = 6
_GLANCE_NODES = 24
_OWN_EVENTS = 15
_JOBS_SEARCHED = 1000
_NAMESPACES_OFFERED = 200


class Views:
    """One method for each screen."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._mirror = Mirror(api)
        self._reads = Reads(api)
        self._screens = {
            "overview": self._overview,
            "groups": self._groups,
            "group": self._group,
            "jobs": self._jobs,
            "job": self._job,
            "demand": self._demand,
            "nodes": self._nodes,
            "node": self._node,
            "teams": self._teams,
            "autoscalers": self._autoscalers,
            "history": self._history,
        }

    async def show(self, name: str, query: Query) -> Json:
        """A screen's data, with the counts that every screen has."""
        if (screen := self._screens.get(name)) is None:
            raise NotFound(f"there is no page called {quote(name)}")
        await self._mirror.check()
        data = await screen(query, await self._reads.fleet())
        confined, counts = await self._reads.is_confined(), self._mirror.standings
        return {**data, "now": time.time(), "confined": confined, "groupCounts": counts}

    async def _overview(self, query: Query, fleet: Fleet) -> Json:
        places, live = await self._reads.places(), self._mirror.live.values()
        shown = group_listing.needing_attention(live, places, _GLANCE_GROUPS)
        few = len(fleet.nodes) <= _GLANCE_NODES
        return {
            "resources": {name: fleet.resources.get(name) for name in (GPU, CPU, MEMORY)},
            "nodeCounts": fleet.states,
            "nodes": [nodes.describe(node) for node in fleet.nodes] if few else None,
            "map": None if few else fleet.map,
            "groups": await self._ladders(group.id for group in shown),
            "events": await self._events(_GLANCE_EVENTS),
        }

    async def _groups(self, query: Query, fleet: Fleet) -> Json:
        found = self._search(query)
        counts = Counter(group.standing for group in found)
        if standing := query["standing"]:
            found = [group for group in found if group.standing == standing]
        shown, place = query.cut(found[::-1])
        ladders = await self._ladders(group.id for group in shown)
        return {"groups": ladders, "place": place, "counts": counts, **self._namespaces()}

    async def _demand(self, query: Query, fleet: Fleet) -> Json:
        places, found = await self._reads.places(), {group.id for group in self._search(query)}
        shown, place = query.cut([group_id for group_id in places if group_id in found])
        ladders = [group | {"place": places[group["id"]]} for group in await self._ladders(shown)]
        return {"groups": ladders, "place": place, **self._namespaces()}

    async def _group(self, query: Query, fleet: Fleet) -> Json:
        try:
            (record,) = self._mirror.records([query["id"]]) or [
                await self._reads.ask(self._api.get_group, query["id"])
            ]
        except NotFound as error:
            return await self._gone(error, "group", query["id"])
        explanation = (await self._reads.explanations([record])).get(record.placement_group_id)
        asked = record.scheduling_strategy[record.active_option_index].bundles
        indexes, place = query.cut(range(len(record.bundles)))
        bundles = [
            {
                "index": index,
                "node": fleet.mention(record.bundles[index].node_id),
                "resources": dict(sorted(asked[index].resources.items())),
                "devices": list(record.grants[index].devices),
            }
            for index in indexes
        ]
        return {
            "group": groups.describe(record, explanation, brief=False),
            "job": await self._job_in(record.placement_group_id),
            "bundles": bundles,
            "place": place,
            "events": groups.events(record),
        }

    async def _jobs(self, query: Query, fleet: Fleet) -> Json:
        limit = _JOBS_SEARCHED if query["q"] else query.reach
        try:
            listed = await self._reads.ask(
                self._api.list_jobs,
                states=query["state"] or (),
                array_id=query["array"],
                namespace=query["namespace"] or None,
                all_namespaces=not query["namespace"],
                limit=limit,
            )
        except (InvalidArgument, PermissionDenied) as error:
            return {"mistake": str(error)}
        found = job_listing.search(listed, query["q"])
        shown, place = query.cut(found) if query["q"] else query.cut_start(found)
        return {
            "jobs": [jobs.describe(job, brief=True) for job in shown],
            "place": place,
            "searched": limit if query["q"] and len(listed) == limit else None,
        }

    async def _job(self, query: Query, fleet: Fleet) -> Json:
        try:
            job = await self._reads.ask(self._api.get_job, query["id"])
        except NotFound as error:
            return await self._gone(error, "job", query["id"])
        number, rank = query.whole("attempt"), query.whole("rank")
        chosen = [attempt for attempt in job.attempts if number in (None, attempt.number)][-1:]
        ranks, place = query.cut([each for a in chosen for each in job_listing.ranks(a)])
        waiting = [job.placement_group_id] if job.state == JobRecord.PENDING else []
        data: Json = {
            "job": jobs.describe(job, brief=False),
            "groups": await self._ladders(waiting),
            "attempt": chosen[0].number if chosen else None,
            "ranks": [
                {
                    "number": r.number,
                    "node": fleet.mention(r.node_id, r.node_name),
                    "state": r.state,
                }
                for r in ranks
            ],
            "place": place,
            "log": [],
        }
        try:
            if job.attempt_count:
                filters = {"attempt": number, "rank": rank, "tail": jobs.LOG_LINES}
                data["log"] = jobs.log_lines(await self._reads.log(job.job_id, **filters))
        except PermissionDenied:
            data["log"] = None
        except InvalidArgument as error:
            data["mistake"] = str(error)
        return data

    async def _nodes(self, query: Query, fleet: Fleet) -> Json:
        try:
            found = node_listing.search(fleet.nodes, query["q"], free=query.whole("free") or 0)
        except InvalidArgument as error:
            return {"mistake": str(error), "counts": {}, "models": fleet.models}
        shown, place = query.cut(node_listing.in_states(found, query["state"].split()))
        return {
            "nodes": [nodes.describe(node) for node in shown],
            "place": place,
            "counts": Counter(map(node_listing.state_of, found)),
            "models": fleet.models,
        }

    async def _node(self, query: Query, fleet: Fleet) -> Json:
        # The map names nodes by their sequence, which is far shorter than an id.
        by_sequence = (node for node in fleet.nodes if str(node.sequence) == query["id"])
        if (node := fleet.by_id.get(query["id"]) or next(by_sequence, None)) is None:
            error = NotFound(f"no node has the id {quote(query['id'])}")
            return await self._gone(error, "node", query["id"])
        data = {
            "node": nodes.describe(node),
            "events": await self._events(_OWN_EVENTS, node=node.node_id),
        }
        if not node.alive and data["events"] is not None:
            return data | await self._losses(query, node.node_id)
        tenants = list(node_listing.tenants(self._mirror.naming(node.node_id), node.node_id))
        shown, place = query.cut(tenants)
        hidden = node_listing.has_others(node, tenants) and await self._reads.is_confined()
        bundles = [
            {
                "group": groups.mention(tenant.group),
                "hold": tenant.hold,
                "index": tenant.bundle_index,
                "resources": dict(sorted(tenant.resources.items())),
                "devices": list(tenant.devices),
            }
            for tenant in shown
        ]
        return data | {"bundles": bundles, "place": place, "hidden": node_listing.HIDDEN * hidden}

    async def _teams(self, query: Query, fleet: Fleet) -> Json:
        listed = await self._reads.ask(self._api.list_teams)
        shown, place = query.cut(listed)
        key = query["of"] or (GPU if GPU in fleet.resources else CPU)
        resources = guaranteed(listed)
        return {
            "teams": [teams.describe(team, resources) for team in shown],
            "place": place,
            "keys": teams.plottable(listed, fleet),
            "plot": await teams.plot(self._reads, query["period"] or "day", key),
        }

    async def _autoscalers(self, query: Query, fleet: Fleet) -> Json:
        if (statuses := await self._reads.autoscalers()) is None:
            return {"autoscalers": None}
        shown, place = query.cut([(s.report.name, o) for s in statuses for o in s.report.options])
        return {
            "autoscalers": list(map(autoscalers.describe, statuses)),
            "activity": [autoscalers.activity(*entry, self._mirror) for entry in shown],
            "place": place,
        }

    async def _history(self, query: Query, fleet: Fleet) -> Json:
        names = ("kind", "namespace", "group", "node", "person")
        try:
            filters = {name: query[name].strip() for name in names}
            period = {name: query.time(name) for name in ("since", "until")}
            found = await self._reads.ask(
                self._api.list_events, limit=query.reach, **filters, **period
            )
        except (InvalidArgument, PermissionDenied) as error:
            return {"mistake": str(error), "kinds": events.KINDS}
        shown, place = query.cut_start(found)
        return {"events": list(map(events.describe, shown)), "place": place, "kinds": events.KINDS}

    async def _gone(self, error: NotFound, subject: events.Subject, id_: str) -> Json:
        """The log outlasts the records of groups, jobs and nodes."""
        named = {"node" if subject == "node" else "group": id_}
        with suppress(PermissionDenied):
            found = await self._reads.ask(self._api.list_events, limit=_OWN_EVENTS, **named)
            # A filter also takes a name or the start of an id, which may be of something live.
            if id_ and any(events.concerns(event, subject, id_) for event in found):
                return {"gone": True, "events": list(map(events.describe, found))}
        raise error

    async def _job_in(self, group_id: str) -> Json | None:
        """The job that a group was made for, which has the same id."""
        with suppress(NotFound, PermissionDenied):
            job = await self._reads.ask(self._api.get_job, group_id)
            return {"id": job.job_id, "name": job_listing.title(job)}
        return None

    async def _losses(self, query: Query, node_id: str) -> Json:
        """The groups that lost bundles on a node, and how each fares now."""
        ask = self._api.list_events
        lost = await self._reads.ask(ask, limit=query.reach, node=node_id, kind="lost")
        shown, place = query.cut_start(lost)
        ids = (event.placement_group_id for event in shown)
        live = {r.placement_group_id: groups.condition(r) for r in self._mirror.records(ids)}
        losses = [events.describe(e) | {"now": live.get(e.placement_group_id)} for e in shown]
        return {"losses": losses, "place": place}

    async def _events(self, limit: int, **filters: Any) -> list[Json] | None:
        with suppress(PermissionDenied):  # An autoscaler's token reads none.
            found = await self._reads.ask(self._api.list_events, limit=limit, **filters)
            return list(map(events.describe, found))
        return None

    def _search(self, query: Query) -> list[group_listing.GroupSummary]:
        found = group_listing.search(self._mirror.live.values(), query["q"])
        namespace = query["namespace"]
        return [group for group in found if group.namespace == namespace] if namespace else found

    def _namespaces(self) -> Json:
        largest = (+self._mirror.namespaces).most_common(_NAMESPACES_OFFERED)
        return {"namespaces": sorted(name for name, _ in largest)}

    async def _ladders(self, ids: Iterable[str]) -> list[Json]:
        """A group that has its first choice needs no reasons, so the daemon is asked for none."""
        records, content = self._mirror.records(ids), (Standing.PRIMARY, Standing.PAUSED)
        wanting = [record for record in records if group_listing.standing_of(record) not in content]
        told = await self._reads.explanations(wanting)
        return [groups.describe(r, told.get(r.placement_group_id), brief=True) for r in records]
