// Where the viewer is. It is all in the URL's fragment, as in #/groups?standing=waiting&page=2.

export function route() {
  const [, view, query] = location.hash.match(/^#\/(\w*)\??(.*)/) ?? [];
  return { view: view || "overview", query: Object.fromEntries(new URLSearchParams(query)) };
}

export function href(view, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${view}${given.size ? "?" : ""}${given}`;
}

/** The present screen with some of its query changed, from its first page. */
export function amended(changes) {
  const { view, query } = route();
  return href(view, { ...query, page: null, ...changes });
}

/** Whether the viewer has narrowed the present screen. */
export const isFiltered = () => Object.keys(route().query).some((name) => name !== "page");

/** Where the present screen's data is. Times go as Unix seconds, since only here is the zone known. */
export function apiPath() {
  const { view, query } = route();
  for (const name of ["since", "until"]) {
    if (query[name]) query[name] = Date.parse(query[name]) / 1000;
  }
  return `${view}?${new URLSearchParams(query)}`;
}
