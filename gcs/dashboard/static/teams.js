// Teams: what each is guaranteed, holds and borrows, and what they have held over time.

import { h } from "./dom.js";
import { amounts, moment, rough, span, sum } from "./format.js";
import * as parts from "./parts.js";
import { href } from "./route.js";

const { card, code, empty } = parts;

const PERIODS = ["hour", "", "week", "month"];

function plot({ key, start, width, series }) {
  if (!series.length) return empty(`No team held any ${key} in this period.`);
  const name = ({ team }) => team ?? "Other teams";
  const totals = series[0].held.map((_, bar) => sum(series.map(({ held }) => held[bar])));
  const most = Math.max(...totals);
  const column = (_, bar) => {
    const present = series.filter(({ held }) => held[bar]);
    const lines = present.map((each) => `${name(each)}: ${rough(key, each.held[bar])}`);
    return h(
      ".column",
      { title: [moment(start + bar * width), ...lines].join("\n") },
      series.map(({ held }, index) => h(`.series-${index}`, { "--share": held[bar] / most })),
    );
  };
  return h(
    ".plot",
    h("p.axis", h("span", rough(key, most)), h("span", `Each bar is the mean of ${span(width)}`)),
    h(".bars", { role: "img", "aria-label": `${key} held by each team` }, totals.map(column)),
    h("p.axis", h("span", moment(start)), h("span", "Now")),
    h(
      ".legend",
      series.map((each, index) => h("span", h(`i.series-${index}`), name(each))),
    ),
  );
}

function teamRows({ name, policy, rows }) {
  const title = [
    h("a.name", { href: href("groups", { namespace: name }) }, name),
    policy && h("p.faint", policy),
  ];
  const row = ({ key, promised, guarantee, limit, owner_limit, held, borrowed, waiting }, index) => {
    const amount = (value) => (value == null ? h("span.faint", "–") : amounts(key, value));
    return [
      index === 0 && title,
      key,
      promised > guarantee
        ? h("span.warning", `${amounts(key, guarantee)} of ${amounts(key, promised)}`)
        : amount(guarantee),
      guarantee ? h(".meter", amount(held ?? 0), parts.bar(held / guarantee)) : amount(held ?? 0),
      borrowed ? h("strong.warning", amount(borrowed)) : amount(borrowed),
      [amount(limit), owner_limit !== null && h("p.faint", amount(owner_limit), " for each owner")],
      amount(waiting),
    ];
  };
  return rows.length ? rows.map(row) : [[title, "–", "", "", "", "", ""]];
}

export function teams({ teams, place, keys, plot: usage }) {
  const columns = ["Team", "Resource", "Guarantee", "Held", "Borrowed", "Limit", "Waiting for"];
  return [
    parts.filters(
      parts.choices("period", "Day", PERIODS),
      parts.select("of", "Resource", keys, null, usage.key),
    ),
    card("Usage", `${usage.key} held`, plot(usage)),
    card(
      "Teams",
      "Now",
      teams.length
        ? parts.table(columns, teams.flatMap(teamRows))
        : empty("No team has a quota or a group. ", code("gcs quota set"), " gives one a quota."),
      parts.pager(place, teams),
    ),
  ];
}
