// Groups, each with its ladder of options.

import { h } from "./dom.js";
import { capital, count, duration, moment, number, resources, span } from "./format.js";
import * as parts from "./parts.js";
import { href, route } from "./route.js";

const { badge, card, code, empty, filters, groupLink, pager } = parts;

export const STANDINGS = ["primary", "fallback", "waiting", "paused"];
const ACCELERATOR = "ray.io/accelerator-type";
const VERDICTS = {
  FITS_NOW: "Fits now",
  FITS_LATER: "Fits once others leave",
  OVER_QUOTA: "Over quota",
  INFEASIBLE: "Fits no present nodes",
  UNDECIDED: "Undecided",
};

function stateBadge(group) {
  if (group.state === "PREPARED") return badge(group.standing, "Confirming");
  if (group.state === "RESCHEDULING") {
    return badge("trouble", group.active === null ? "Rescheduling" : "Repairing");
  }
  if (group.infeasible && group.standing === "waiting") return badge("trouble", "Infeasible");
  if (group.stuck && group.standing === "waiting") return badge("trouble", "Stuck");
  const placed = { primary: "On primary", fallback: "On fallback" };
  return badge(group.standing, placed[group.standing] ?? capital(group.standing));
}

function shape(option) {
  const term = ([key, value]) =>
    h("span.chip", { title: key }, key === ACCELERATOR ? value : `${key}=${value}`);
  const run = (run, index) => [
    h("span", `${index ? "+ " : ""}${number(run.count)} × (${resources(run.resources)})`),
    Object.entries(run.selector).map(term),
  ];
  return h(
    ".shape",
    option.name && h("strong", option.name),
    option.runs.map(run),
    option.moreBundles > 0 && h("span", `+ ${count(option.moreBundles, "more bundle")}`),
    option.layout.filter((each) => each !== "PACK").map((each) => h("span.chip", each)),
  );
}

/** In a list, options after the active one are not in question, and get no reasons. */
function ladder(group, { whole = false } = {}) {
  const rung = (option) => {
    const active = option.index === group.active;
    const spare = !whole && group.active !== null && option.index > group.active;
    const verdict = active ? "Active" : spare ? "In reserve" : VERDICTS[option.verdict];
    const reasons = spare ? [] : option.reasons;
    return h(
      `li.rung.${active ? "active" : spare ? "spare" : (option.verdict ?? "").toLowerCase()}`,
      h("span.step", option.index),
      shape(option),
      h("span.verdict", verdict),
      reasons.length > 0 &&
        h(".reasons", whole ? reasons.map((reason) => h("p", reason)) : reasons.join(" ")),
    );
  };
  const hidden = group.optionCount - group.options.length;
  const more = h("a", { href: href("group", { id: group.id }) }, count(hidden, "more option"));
  return h("ol.ladder", group.options.map(rung), hidden > 0 && h("li.more", more));
}

export function groupList(groups, now, start = null) {
  const entry = (group, index) =>
    h(
      "article.group",
      h(
        ".who",
        h(
          "h3",
          start !== null && h("span.faint", `${number(start + index + 1)}. `),
          groupLink(group),
        ),
        h(
          "p",
          stateBadge(group),
          group.standing === "waiting" && h("span", duration(now - group.waitingSince)),
          group.waitsToMove && h("span", "waits to move"),
          group.nodeCount > 0 && h("span", count(group.nodeCount, "node")),
          group.priority !== 0 && h("span", `priority ${group.priority}`),
        ),
      ),
      ladder(group),
    );
  return groups.map(entry);
}

export function noGroups() {
  return empty("No groups yet. ", code("gcs create --bundle CPU=1"), " asks for one.");
}

export function groups({ groups, place, groupCounts, now }) {
  const { q, standing } = route().query;
  const none = q || standing ? empty("No group matches.") : noGroups();
  return [
    filters("Name, namespace or id", [...STANDINGS, "removed"], groupCounts),
    card(
      "Groups",
      "Newest first",
      groups.length ? groupList(groups, now) : none,
      pager(place, groups),
    ),
  ];
}

export function demand({ groups, place, now }) {
  // Among the results of a search, numbers would not be places in the queue.
  const start = route().query.q ? null : place.start;
  return [
    filters("Name, namespace or id"),
    card(
      "Pending demand",
      "In the order of the queue",
      groups.length ? groupList(groups, now, start) : empty("No group is waiting."),
      pager(place, groups),
    ),
  ];
}

export function group(data) {
  const { group, events, now } = data;
  const where = (bundle) =>
    bundle.node.id ? parts.nodeLink(bundle.node) : badge("trouble", "Lost");
  return [
    h(
      ".heading",
      h("h1", groupLink(group), stateBadge(group)),
      h("p", `${capital(group.summary)} ${group.queue}`),
    ),
    parts.facts({
      Id: code(group.id),
      Namespace: group.namespace,
      Owner: group.owner,
      Created: moment(group.createTime),
      Priority: String(group.priority),
      Preemptible: group.preemptible ? "Yes" : "No",
      Upgrades: group.upgrade ? "Yes" : "No",
      "Time limit": group.timeLimit > 0 && span(group.timeLimit),
      Lifetime: group.detached ? "Until removed" : "Its client's",
      Epoch: number(group.epoch),
    }),
    card("Options", "Best first", ladder(group, { whole: true })),
    h(
      ".columns",
      parts.bundleTable(data, "Node", where),
      card("History", null, parts.timeline(events, now, { named: false })),
    ),
  ];
}

export function history({ events, place, now }) {
  return [
    filters("Name, namespace or id"),
    card("History", "Newest first", parts.timeline(events, now), pager(place, events)),
  ];
}
