// Nodes: as tiles when there are few, as a map when there are many, and in a table.

import { h } from "./dom.js";
import { timeline } from "./events.js";
import { amounts, capital, count, duration, moment, number } from "./format.js";
import { percent, resources, sum } from "./format.js";
import * as groups from "./groups.js";
import * as parts from "./parts.js";
import { href, isFiltered, route } from "./route.js";

const { badge, card, code, empty, groupLink, meter, nodeLink, pager, table } = parts;

const COMMON = ["GPU", "CPU", "memory"];
const LEVELS = { 0: "idle", 1: "use-1", 2: "use-2", 3: "use-3", 4: "use-4" };
const MAP_AREA = 6000;
const MAP_WIDTH = 100;

const stateBadge = (node) => badge(node.state, capital(node.state));
const none = () => h("span.faint", "–");
const share = (part) => h(".meter", h("span", percent(part)), parts.bar(part));

/** The states that some nodes are in, with the usual one first. */
export const states = (counts) => Object.keys(counts).sort();

function devices(node) {
  const device = ({ taken, withdrawn }, index) =>
    withdrawn
      ? h("span.device.dead", { "--share": 1, title: `GPU ${index} is withdrawn` })
      : h("span.device", { "--share": taken, title: `GPU ${index}: ${percent(taken)} held` });
  return h(".devices", node.devices.map(device));
}

function labels(node) {
  const chip = ([key, value]) => h("span.chip", `${key}=${value}`);
  return h(".chips", Object.entries(node.labels).map(chip));
}

export function noNodes() {
  return empty("No nodes yet. ", code("gcs node"), " adds a machine.");
}

export function tiles(nodes) {
  const tile = (node) => {
    const name = COMMON.find((each) => node.resources[each]) ?? Object.keys(node.resources)[0];
    const use = node.resources[name];
    const impaired = node.state !== "alive";
    return h(
      `a.tile.${node.state}`,
      { href: href("node", { id: node.id }) },
      h("p", h("strong", node.name), h("span", impaired ? capital(node.state) : node.kind)),
      node.devices.length ? devices(node) : parts.bar(use ? use[0] / use[1] : 0),
      h("p", h("span", use ? `${amounts(name, ...use)} ${name}` : "No resources")),
    );
  };
  return h(".tiles", nodes.map(tile));
}

/** One square for each node. A path for each colour keeps 10,000 of them to a few elements. */
export function map({ blocks, marks }) {
  const tones = { ...LEVELS, ...marks };
  const total = blocks.reduce((cells, kind) => cells + kind.cells.length, 0);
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
        Object.entries(paths).map(([cell, d]) => h(`path.${tones[cell]}`, { d })),
      ),
    ];
  };
  const key = (label, ...cells) =>
    h(
      "span",
      [...cells].map((cell) => h(`i.${tones[cell]}`)),
      label,
    );
  return h(
    ".map",
    blocks.map(block),
    h(
      ".legend",
      key("Idle", 0),
      key("Part to full", 1, 2, 3, 4),
      Object.entries(marks).map(([mark, state]) => key(capital(state), mark)),
    ),
  );
}

function freeGpus({ model, free, total }) {
  return h(
    "a.card.figure",
    { href: href("nodes", { q: model && `${groups.ACCELERATOR}=${model}`, free: 1 }) },
    h("h2", `Whole ${model || "unlabelled"} GPUs free`),
    h("p", h("strong", number(free)), ` of ${number(total)}`),
  );
}

function nodeRow(node) {
  const measured = node.devices.map(({ busy }) => busy).filter((busy) => busy !== null);
  return [
    [nodeLink(node), h("p.faint", code(node.id.slice(0, 8)))],
    [
      stateBadge(node),
      node.reservations > 0 && h("p.faint", `Reserved by ${count(node.reservations, "group")}`),
      node.faults.map((fault) => h("p.fault", { title: fault }, capital(fault))),
    ],
    node.devices.length
      ? h(".meter", h("span", amounts("GPU", ...(node.resources.GPU ?? [0, 0]))), devices(node))
      : meter("GPU", node.resources.GPU),
    measured.length ? percent(sum(measured) / measured.length) : none(),
    meter("CPU", node.resources.CPU),
    meter("memory", node.resources.memory),
    labels(node),
  ];
}

export function nodes({ nodes, place, counts, models, mistake }) {
  const live = sum(Object.values(counts)) - (counts.dead ?? 0);
  const { state: chosen } = route().query;
  const offered = states(chosen ? { [chosen]: 0, ...counts } : counts);
  const columns = ["Node", "State", "GPUs held", "GPUs busy", "CPU", "Memory", "Labels"];
  const nothing = parts.nothing({ mistake }, "node", noNodes(), isFiltered() || counts.dead);
  return [
    h(".figures", models.map(freeGpus)),
    parts.filters(
      parts.choices("state", "Not dead", offered, { ...counts, "": live }),
      parts.field("free", "Whole GPUs free", { type: "number", min: 0, placeholder: "At least" }),
      parts.field("q", "Search", { placeholder: "Name or label=value" }),
    ),
    card(
      "Nodes",
      "Held / total. Busy is measured.",
      nodes?.length ? [table(columns, nodes.map(nodeRow)), pager(place, nodes)] : nothing,
    ),
  ];
}

/** What became of the groups of a dead node. */
function losses({ losses, place, confined }) {
  const row = ({ subject, text, now }) => [
    groupLink(subject),
    now ? groups.stateBadge(now) : badge("removed", "Removed"),
    capital(text),
  ];
  return card(
    "Its groups",
    parts.scope({ confined }),
    losses.length ? table(["Group", "Now", "Then"], losses.map(row)) : empty("None lost a bundle."),
    pager(place, losses),
  );
}

export function node(data) {
  const { node, events, now } = data;
  const uses = Object.entries(node.resources).map(([name, pair]) => [name, meter(name, pair)]);
  const device = ({ taken, withdrawn, busy, memory }, index) => [
    index,
    withdrawn ? badge("dead", "Withdrawn") : share(taken),
    busy === null ? none() : share(busy),
    meter("memory", memory),
  ];
  const tenant = ({ group, hold }) => [
    groupLink(group),
    hold !== "held" && [" ", badge("waiting", capital(hold))],
  ];
  const all = h("a", { href: href("history", { node: node.id }) }, "View all");
  return [
    h(
      ".heading",
      h("h1", node.name, stateBadge(node)),
      labels(node),
      node.faults.map((fault) => h("p.warning", capital(fault))),
    ),
    parts.facts({
      Id: code(node.id),
      Address: node.address,
      "Node type": node.nodeType,
      Instance: node.instance,
      "Idle for": node.idleSince && duration(now - node.idleSince),
      "Reserved by": node.reservations > 0 && count(node.reservations, "group"),
      "Kept free for them": resources(node.kept),
      "Used by other work": resources(node.outsideUse),
      "Cordoned by": node.cordonedBy,
      "Drained by": node.drainedBy,
      "Groups leave by": node.state === "draining" && moment(node.drainDeadline),
      "Cause of death": node.deathCause,
    }),
    h(
      ".columns",
      h(
        ".stack",
        data.losses ? losses(data) : parts.bundleTable(data, "Group", tenant),
        node.devices.length > 0 &&
          card(
            "GPUs",
            "Busy and memory are measured",
            table(["GPU", "Held", "Busy", "Memory"], node.devices.map(device)),
          ),
      ),
      h(
        ".stack",
        card("Resources", null, table(["Resource", "Held"], uses)),
        events?.length > 0 && card("History", all, timeline(events, now)),
      ),
    ),
  ];
}
