// What has happened, from the daemon's log or from one group's history.

import { h } from "./dom.js";
import { capital, count, duration, moment } from "./format.js";
import * as parts from "./parts.js";
import { href } from "./route.js";

const { card, empty, field, nodeLink } = parts;

const LINKS = {
  group: parts.groupLink,
  job: parts.jobLink,
  node: nodeLink,
  team: ({ name }) => h("a.name", { href: href("teams") }, name),
};

/** Events, of which those from the log have a subject. */
export function timeline(events, now) {
  const where = ({ nodes = [], moreNodes }) =>
    nodes.length > 0 &&
    h("span.where", nodes.map(nodeLink), moreNodes > 0 && count(moreNodes, "other"));
  const entry = (event) =>
    h(
      `li.${event.kind.toLowerCase()}`,
      h(
        "p",
        { title: event.text },
        event.subject ? [LINKS[event.about](event.subject), " ", event.text] : capital(event.text),
        where(event),
      ),
      h(
        "time",
        { title: moment(event.time) },
        h("span", moment(event.time)),
        `${duration(now - event.time)} ago`,
      ),
    );
  return h("ol.timeline", events.map(entry));
}

/** The log's latest events, or why there are none. With null, the token may read none. */
export function latest(data) {
  if (data.events === null) return empty("Events are hidden from this token.");
  if (data.events?.length) return timeline(data.events, data.now);
  return parts.nothing(data, "event", empty("Nothing has happened yet."));
}

export function events(data) {
  const { events, place, kinds } = data;
  return [
    parts.filters(
      parts.select("kind", "Kind", kinds, "Any"),
      field("group", "Group or job", { placeholder: "Name, start* or id" }),
      field("node", "Node", { placeholder: "Name, start* or id" }),
      field("person", "Person", { placeholder: "A token's name" }),
      field("namespace", "Namespace"),
      field("since", "From", { type: "datetime-local" }),
      field("until", "Until", { type: "datetime-local" }),
    ),
    card(
      "History",
      [parts.scope(data), "Newest first"],
      latest(data),
      events && parts.pager(place, events),
    ),
  ];
}

/** The page of a group, a job or a node of which only events are left. */
export function gone({ events, now }) {
  return card("History", "Its record is no longer kept", timeline(events, now));
}
