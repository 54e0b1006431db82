// The pieces that several screens share.

import { h } from "./dom.js";
import { amounts, capital, number, resources } from "./format.js";
import { amended, href, isFiltered, route } from "./route.js";

export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const empty = (...words) => h("p.empty", words);
export const code = (text) => h("code", text);
export const nodeLink = (node) => h("a.name", { href: href("node", { id: node.id }) }, node.name);

function scopedLink(view, { id, namespace, name }) {
  const team = namespace !== "default" && h("span.scope", `${namespace}/`);
  return h("a.name", { href: href(view, { id }) }, team, h("bdi", name));
}

export const groupLink = (group) => scopedLink("group", group);
export const jobLink = (job) => scopedLink("job", job);

/** Begins the aside of a list that has only what a user's token may see. */
export const scope = ({ confined }) => confined && "Only this token's namespace. ";

/** Says why a list is empty. `none` is for when there is truly nothing. */
export function nothing({ mistake, confined }, noun, none, filtered = isFiltered()) {
  const hidden = "Other namespaces are hidden from this token.";
  if (mistake) return empty(`${capital(mistake)}.`);
  if (filtered) return empty(`No ${noun} matches.`, confined && ` ${hidden}`);
  return confined ? empty(`This namespace has no ${noun}s. ${hidden}`) : none;
}

export function card(title, aside, ...content) {
  return h("section.card", h("header", h("h2", title), h(".aside", aside)), content);
}

export function table(columns, rows) {
  return h(
    ".scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map((column) => h("th", column)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) =>
          h(
            "tr",
            row.map((cell) => h("td", cell)),
          ),
        ),
      ),
    ),
  );
}

/** Named values. Those that are empty are left out. */
export function facts(given) {
  const known = Object.entries(given).filter(([, value]) => value);
  return h(
    "dl.facts",
    known.map(([name, value]) => h("", h("dt", name), h("dd", value))),
  );
}

export const bar = (share) => h(".bar", h(".fill", { "--share": share }));

export function meter(name, use) {
  if (!use) return h("span.faint", "–");
  return h(".meter", h("span", amounts(name, ...use)), bar(use[0] / use[1]));
}

export const filters = (...controls) => h(".filters", controls);

const amend = (name) => (event) => location.replace(amended({ [name]: event.target.value }));

/** A box for one part of the query. */
export function field(name, label, attributes = {}) {
  const value = route().query[name] ?? "";
  return h("label", label, h("input", { type: "search", value, oninput: amend(name), ...attributes }));
}

/** A menu for one part of the query. `any` is the entry that leaves it out, if there is one. */
export function select(name, label, values, any, chosen = route().query[name] ?? "") {
  const option = (value) =>
    h("option", { value, selected: value === chosen ? "" : null }, value || any);
  const offered = new Set([...(any ? [""] : []), ...values, chosen]);
  return h("label", label, h("select", { oninput: amend(name) }, [...offered].map(option)));
}

/** Links for one part of the query, with their counts if those are known. `first` leaves it out. */
export function choices(name, first, values, counts) {
  const chosen = route().query[name] ?? "";
  const choice = (value) =>
    h(
      "a",
      { href: amended({ [name]: value }), "aria-current": value === chosen ? "true" : null },
      capital(value || first),
      counts && h("span.faint", number(counts[value] ?? 0)),
    );
  return h(".choices", (values.includes("") ? values : ["", ...values]).map(choice));
}

export function pager({ page, pages, start, total }, shown) {
  const step = (label, to) =>
    to >= 1 && to <= pages ? h("a", { href: amended({ page: to }) }, label) : h("span", label);
  const range = `${number(start + 1)}–${number(start + shown.length)}`;
  return (
    pages > 1 &&
    h(
      "footer.pager",
      h("p", total === null ? `${range}, and there are more` : `${range} of ${number(total)}`),
      step("Previous", page - 1),
      step("Next", page + 1),
    )
  );
}

/** Bundles, with a first column that says where each is or whose. */
export function bundleTable({ bundles, place, hidden }, column, cell) {
  const row = (bundle) => [
    cell(bundle),
    bundle.index,
    resources(bundle.resources),
    bundle.devices.join(", ") || h("span.faint", "–"),
  ];
  return card(
    "Bundles",
    !hidden && number(place.total),
    bundles.length > 0 && table([column, "Index", "Resources", "GPU devices"], bundles.map(row)),
    hidden ? empty(hidden) : !bundles.length && empty("No bundles are held."),
    pager(place, bundles),
  );
}
