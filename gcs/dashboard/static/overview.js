// The first screen: the whole cluster at a glance.

import { h } from "./dom.js";
import { latest } from "./events.js";
import { amounts, number, percent, sum } from "./format.js";
import * as groups from "./groups.js";
import * as nodes from "./nodes.js";
import { bar, card } from "./parts.js";
import { href } from "./route.js";

function resource(title, name, use) {
  const share = use && use[0] / use[1];
  return (
    use &&
    h(
      ".card.figure",
      h("h2", `${title} held`),
      h("strong", percent(share)),
      bar(share),
      h("p", amounts(name, ...use)),
    )
  );
}

function census(title, view, filter, standings, counts) {
  const present = standings.filter((standing) => counts[standing]);
  const link = (standing) =>
    h(
      "a",
      { href: href(view, { [filter]: standing }) },
      h(`i.${standing}`),
      `${number(counts[standing])} ${standing === "trouble" ? "in trouble" : standing}`,
    );
  return h(
    ".card.figure.wide",
    h("h2", title),
    h("strong", number(sum(Object.values(counts)))),
    h(
      ".bar",
      present.map((standing) => h(`.part.${standing}`, { "--count": counts[standing] })),
    ),
    h("p.legend", present.length ? present.map(link) : "None"),
  );
}

export function overview(data) {
  const { resources, now } = data;
  const all = (view) => h("a", { href: href(view) }, "View all");
  const title = data.confined ? "Groups of this namespace" : "Groups";
  const few = data.nodes?.length ? nodes.tiles(data.nodes) : nodes.noNodes();
  const listed = data.groups.length ? groups.groupList(data.groups, now) : groups.noGroups(data);
  return [
    h(
      ".figures",
      census(title, "groups", "standing", groups.STANDINGS, data.groupCounts),
      census("Nodes", "nodes", "state", nodes.states(data.nodeCounts), data.nodeCounts),
      resource("GPUs", "GPU", resources.GPU),
      resource("CPUs", "CPU", resources.CPU),
      resource("Memory", "memory", resources.memory),
    ),
    h(
      ".columns",
      card("Groups", all("groups"), listed),
      h(
        ".stack",
        card("Nodes", all("nodes"), data.map ? nodes.map(data.map) : few),
        card("History", all("history"), h(".brief", latest(data))),
      ),
    ),
  ];
}
