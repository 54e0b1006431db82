// What autoscalers say that they are doing.

import { h } from "./dom.js";
import { capital, count, duration, number } from "./format.js";
import { badge, card, code, empty, groupLink, meter, pager, table } from "./parts.js";

const TONES = { LAUNCHING: "primary", REPLACING: "primary", BLOCKED: "waiting" };

function activityRow({ status, option, detail, groups, groupCount, autoscaler }) {
  const others = groupCount - groups.length;
  return [
    badge(TONES[status] ?? "trouble", capital(status.toLowerCase())),
    h(".chips", groups.map(groupLink), others > 0 && h("span.faint", count(others, "other"))),
    option,
    detail,
    autoscaler,
  ];
}

function typeRow(type) {
  return [
    [h("strong", type.name), type.shortage && h("p.warning", type.shortage)],
    type.max ? meter("nodes", [type.running, type.max]) : number(type.running),
    number(type.booting),
    number(type.min),
    number(type.price * (type.running + type.booting)),
  ];
}

export function autoscalers({ autoscalers, activity, place, now }) {
  if (!autoscalers) {
    return card("Autoscalers", null, empty("Autoscalers are hidden from this token."));
  }
  if (!autoscalers.length) {
    const hint = empty("No autoscaler is reporting. ", code("gcs autoscaler"), " starts one.");
    return card("Autoscalers", null, hint);
  }
  const types = ["Node type", "Running / most", "Booting", "Fewest", "Cost an hour"];
  return [
    autoscalers.map(({ name, reportTime, nodeTypes }) =>
      card(
        name,
        `Reported ${duration(now - reportTime)} ago`,
        nodeTypes.length ? table(types, nodeTypes.map(typeRow)) : empty("It names no node types."),
      ),
    ),
    card(
      "Activity",
      null,
      activity.length
        ? table(["Status", "Groups", "Option", "Detail", "Autoscaler"], activity.map(activityRow))
        : empty("There is nothing to launch."),
      pager(place, activity),
    ),
  ];
}
