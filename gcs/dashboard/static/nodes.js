// Nodes: as tiles when there are few, as a map when there are many, and in a table.

import { h } from "./dom.js";
import { amounts, capital, count, duration, moment, percent, resources } from "./format.js";
import * as parts from "./parts.js";
import { href, route } from "./route.js";

const { badge, card, code, empty, meter, nodeLink } = parts;

export const STANDINGS = ["busy", "idle", "cordoned", "unhealthy", "draining", "dead"];
const COMMON = ["GPU", "CPU", "memory"];
const CELLS = {
  0: "idle",
  1: "use-1",
  2: "use-2",
  3: "use-3",
  4: "use-4",
  c: "cordoned",
  u: "unhealthy",
  d: "draining",
  x: "dead",
};
const MAP_AREA = 6000;
const MAP_WIDTH = 100;

const stateBadge = (node) => badge(node.standing, capital(node.standing));

function devices(node) {
  const device = (used, index) =>
    index in node.withdrawn
      ? h("span.device.dead", { "--share": 1, title: `GPU ${index} is withdrawn` })
      : h("span.device", { "--share": used, title: `GPU ${index}: ${percent(used)} reserved` });
  return h(".devices", node.devices.map(device));
}

function labels(node) {
  const chip = ([key, value]) =>
    h("span.chip", { title: key }, `${key.replace(/^ray\.io\//, "")}=${value}`);
  return h(".chips", Object.entries(node.labels).map(chip));
}

export function noNodes() {
  return empty("No nodes yet. ", code("gcs node"), " adds a machine.");
}

export function tiles(nodes) {
  const tile = (node) => {
    const name = COMMON.find((each) => node.resources[each]) ?? Object.keys(node.resources)[0];
    const use = node.resources[name];
    const impaired = !["busy", "idle"].includes(node.standing);
    return h(
      `a.tile.${node.standing}`,
      { href: href("node", { id: node.id }) },
      h("p", h("strong", node.name), h("span", impaired ? capital(node.standing) : node.kind)),
      node.devices.length ? devices(node) : parts.bar(use[0] / use[1]),
      h("p", h("span", use && `${amounts(name, ...use)} ${name}`)),
    );
  };
  return h(".tiles", nodes.map(tile));
}

/** One square for each node. A path for each colour keeps 10,000 of them to a few elements. */
export function map(kinds) {
  const total = kinds.reduce((cells, kind) => cells + kind.cells.length, 0);
  const columns = Math.max(24, Math.ceil(MAP_WIDTH * Math.sqrt(total / MAP_AREA)));
  const block = ({ kind, cells, sequences }) => {
    const paths = {};
    [...cells].forEach((cell, index) => {
      paths[cell] ??= "";
      paths[cell] += `M${index % columns} ${Math.floor(index / columns)}h.82v.82h-.82z`;
    });
    const onclick = ({ currentTarget, clientX, clientY }) => {
      const { left, top, width } = currentTarget.getBoundingClientRect();
      const cell = (pixels) => Math.floor((pixels * columns) / width);
      const id = sequences[cell(clientY - top) * columns + cell(clientX - left)];
      if (id) location.hash = href("node", { id });
    };
    const viewBox = `0 0 ${columns} ${Math.ceil(cells.length / columns)}`;
    return [
      h("p", h("strong", kind), h("span", count(cells.length, "node"))),
      h(
        "svg",
        { viewBox, onclick, role: "img", "aria-label": `Use of each ${kind} node` },
        Object.entries(paths).map(([cell, d]) => h(`path.${CELLS[cell]}`, { d })),
      ),
    ];
  };
  const key = (label, ...cells) =>
    h(
      "span",
      [...cells].map((cell) => h(`i.${CELLS[cell]}`)),
      label,
    );
  return h(
    ".map",
    kinds.map(block),
    h(
      ".legend",
      key("Idle", 0),
      key("Part to full", 1, 2, 3, 4),
      key("Cordoned", "c"),
      key("Draining", "d"),
      key("Dead", "x"),
    ),
  );
}

export function nodes({ nodes, place, nodeCounts }) {
  const { q, standing } = route().query;
  const row = (node) => [
    [nodeLink(node), h("p.faint", code(node.id.slice(0, 8)))],
    stateBadge(node),
    node.devices.length
      ? h(".meter", h("span", amounts("GPU", ...node.resources.GPU)), devices(node))
      : meter("GPU", node.resources.GPU),
    meter("CPU", node.resources.CPU),
    meter("memory", node.resources.memory),
    labels(node),
  ];
  const columns = ["Node", "State", "GPU", "CPU", "Memory", "Labels"];
  const none = q || standing ? empty("No node matches.") : noNodes();
  return [
    parts.filters("Host, id or label", STANDINGS, nodeCounts),
    card(
      "Nodes",
      "Reserved / total",
      nodes.length ? parts.table(columns, nodes.map(row)) : none,
      parts.pager(place, nodes),
    ),
  ];
}

export function node(data) {
  const { node, now } = data;
  const use = ([name, pair]) => [name, meter(name, pair)];
  const device = (used, index) => [
    `GPU ${index}`,
    index in node.withdrawn
      ? `Withdrawn: ${node.withdrawn[index]}`
      : h(".meter", h("span", percent(used)), parts.bar(used)),
  ];
  const uses = [...Object.entries(node.resources).map(use), ...node.devices.map(device)];
  return [
    h(".heading", h("h1", node.name, stateBadge(node)), labels(node)),
    parts.facts({
      Id: code(node.id),
      Address: node.address,
      "Node type": node.nodeType,
      Instance: node.instance,
      "Idle for": node.standing === "idle" && duration(now - node.idleSince),
      "Waited for by": node.reservations > 0 && count(node.reservations, "group"),
      "Kept free for them": resources(node.kept),
      "Health check": node.healthFailure,
      "Avoided because": node.avoidedBecause,
      "Cordoned by": node.cordonedBy,
      "Drained by": node.drainedBy,
      "Groups leave by": node.drainDeadline && moment(node.drainDeadline),
      "Cause of death": node.deathCause,
    }),
    h(
      ".columns",
      parts.bundleTable(data, "Group", (bundle) => parts.groupLink(bundle.group)),
      card("Resources", null, parts.table(["Resource", "Reserved"], uses)),
    ),
  ];
}
