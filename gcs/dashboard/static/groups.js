// Groups, each with its ladder of options.

import { h } from "./dom.js";
import { timeline } from "./events.js";
import { capital, count, duration, moment, number, resources, span, sum } from "./format.js";
import * as parts from "./parts.js";
import { href } from "./route.js";

const { badge, card, code, empty, groupLink, pager } = parts;

export const STANDINGS = ["trouble", "waiting", "fallback", "primary", "paused"];
export const ACCELERATOR = "ray.io/accelerator-type";
const VERDICTS = {
  FITS_NOW: "Fits now",
  FITS_LATER: "Fits once others leave",
  OVER_QUOTA: "Over quota",
  INFEASIBLE: "Fits no present nodes",
  UNDECIDED: "Undecided",
};

export function stateBadge(group) {
  if (group.trouble) return badge("trouble", capital(group.trouble));
  if (group.state === "PREPARED") return badge("waiting", "Confirming");
  if (group.infeasible && group.standing === "waiting") return badge("trouble", "Infeasible");
  const placed = { primary: "On primary", fallback: "On fallback" };
  return badge(group.standing, placed[group.standing] ?? capital(group.standing));
}

function shape(option, more) {
  const term = ([key, value]) =>
    h("span.chip", { title: key }, key === ACCELERATOR ? value : `${key}=${value}`);
  const kind = (kind, index) => [
    h("span", `${index ? "+ " : ""}${number(kind.count)} × (${resources(kind.resources)})`),
    Object.entries(kind.selector).map(term),
  ];
  return h(
    ".shape",
    option.name && h("strong", option.name),
    option.kinds.map(kind),
    option.moreBundles > 0 && more(option.moreBundles, "more bundle"),
    option.layout.filter((each) => each !== "PACK").map((each) => h("span.chip", each)),
  );
}

/** In a list, options after the active one are not in question, and get no reasons. */
function ladder(group, { whole = false } = {}) {
  const more = (total, noun) =>
    h("a.pick", { href: href("group", { id: group.id }) }, `+ ${count(total, noun)}`);
  const rung = (option) => {
    const active = option.index === group.active;
    const spare = !whole && group.active !== null && option.index > group.active;
    const verdict = active ? "Active" : spare ? "In reserve" : VERDICTS[option.verdict];
    const reasons = spare ? [] : option.reasons;
    const tone = active ? "active" : spare ? "spare" : (option.verdict ?? "").toLowerCase();
    return h(
      `li.rung.${tone}.${active && group.trouble ? "trouble" : ""}`,
      h("span.step", option.index),
      shape(option, more),
      h("span.verdict", verdict),
      reasons.length > 0 &&
        h(".reasons", whole ? reasons.map((reason) => h("p", reason)) : reasons.join(" ")),
    );
  };
  const hidden = group.optionCount - group.options.length;
  const rest = hidden > 0 && h("li.more", more(hidden, "more option"));
  return h("ol.ladder", group.options.map(rung), rest);
}

export function groupList(groups, now) {
  const facts = (group) => [
    group.noticeEnds > now && `${duration(group.noticeEnds - now)} left`,
    group.waitingSince ? duration(now - group.waitingSince) : group.place && "waits to move",
    group.stalled,
    group.nodeCount > 0 && count(group.nodeCount, "node"),
    group.priority !== 0 && `priority ${group.priority}`,
  ];
  const entry = (group) =>
    h(
      "article.group",
      h(
        ".who",
        h("h3", group.place && h("span.faint", `${number(group.place)}. `), groupLink(group)),
        h(
          "p",
          stateBadge(group),
          facts(group).map((fact) => fact && h("span", fact)),
        ),
      ),
      ladder(group),
    );
  return groups.map(entry);
}

export function noGroups(data) {
  const hint = empty("No groups yet. ", code("gcs create --bundle CPU=1"), " asks for one.");
  return parts.nothing(data, "group", hint);
}

const search = (namespaces) => [
  parts.select("namespace", "Namespace", namespaces, "All"),
  parts.field("q", "Search", { placeholder: "Name or id" }),
];

export function groups(data) {
  const { groups, place, counts, namespaces, now } = data;
  const all = { ...counts, "": sum(Object.values(counts)) };
  const removed = h("a", { href: href("history", { kind: "removed" }) }, "Removed groups");
  return [
    parts.filters(parts.choices("standing", "All", STANDINGS, all), search(namespaces)),
    card(
      "Groups",
      [parts.scope(data), "Newest first. ", removed],
      groups.length ? groupList(groups, now) : noGroups(data),
      pager(place, groups),
    ),
  ];
}

export function demand(data) {
  const { groups, place, namespaces, now } = data;
  const none = parts.nothing(data, "waiting group", empty("No group is waiting."));
  return [
    parts.filters(search(namespaces)),
    card(
      "Pending demand",
      [parts.scope(data), "By place in the queue of all teams"],
      groups.length ? groupList(groups, now) : none,
      pager(place, groups),
    ),
  ];
}

export function group(data) {
  const { group, job, events, now } = data;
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
      Job: job && h("a.pick", { href: href("job", { id: job.id }) }, job.name),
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
      card("History", null, timeline(events, now)),
    ),
  ];
}
