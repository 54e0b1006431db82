// Signs in, and keeps the screen current for as long as it can be seen.

import { autoscalers } from "./autoscalers.js";
import { h, keepingFocus, patch } from "./dom.js";
import { events, gone } from "./events.js";
import { capital, number } from "./format.js";
import { demand, group, groups } from "./groups.js";
import { job, jobs } from "./jobs.js";
import { node, nodes } from "./nodes.js";
import { overview } from "./overview.js";
import { card, code, empty } from "./parts.js";
import { apiPath, href, route } from "./route.js";
import { teams } from "./teams.js";

const TABS = { overview, jobs, groups, demand, nodes, teams, autoscalers, history: events };
const SCREENS = { ...TABS, job, group, node };
const REJECTIONS = { 400: "Bad address", 403: "Hidden", 404: "Not found" };
const REFRESH_MS = 1000;
const STALL_MS = 4000;
const GIVE_UP_MS = 30_000;
const NO_ANSWER = [
  "The dashboard's server does not answer. If it has been restarted, ",
  code("gcs dashboard"),
  " prints its new link.",
];

let timer;
let latest = 0;
let shown = {};
let refusal = "It takes a link that only a holder of the cluster's token can make.";
/** How far down the viewer was, for each entry of the browser's history. */
const scrolls = new Map();

async function call(method, path, secret) {
  try {
    const headers = { Authorization: `Bearer ${encodeURIComponent(secret)}` };
    const signal = AbortSignal.timeout(GIVE_UP_MS);
    const response = await fetch(`api/${path}`, { method, headers, signal });
    return { status: response.status, body: await response.json() };
  } catch {
    return { status: 0, body: { error: "the dashboard's server does not answer" } };
  }
}

async function signIn(code) {
  history.replaceState(null, "", localStorage.wanted ?? href("overview"));
  const { body } = await call("POST", "session", code);
  if (!body.session) return (refusal = `${capital(body.error)}.`);
  localStorage.session = body.session;
  localStorage.removeItem("wanted");
}

function frame(content, problem) {
  const { view } = route();
  const live = shown.data && !problem;
  const tally = (standing, total = shown.data?.groupCounts?.[standing]) =>
    total > 0 && h(`span.badge.${standing}`, { title: capital(standing) }, number(total));
  const tab = (name) =>
    h(
      "a",
      { href: href(name), "aria-current": name === view || name === `${view}s` ? "page" : null },
      capital(name),
      name === "groups" && [tally("trouble"), tally("waiting")],
    );
  document.title = `${capital(view)} · gcs`;
  patch(document.body, [
    h(
      "header.top",
      h("a.brand", { href: href("overview") }, h("img", { src: "icon.svg", alt: "" }), "gcs"),
      h("nav", Object.keys(TABS).map(tab)),
      h(`span.link.${live ? "primary" : "paused"}`, { role: "status" }, live ? "Live" : "Not live"),
    ),
    h(".problem", { role: "alert" }, problem),
    h(`main.${problem ? "stale" : ""}`, content),
  ]);
}

function screen(data) {
  if (data.error) return card(REJECTIONS[data.status], null, empty(`${capital(data.error)}.`));
  return data.gone ? gone(data) : SCREENS[route().view](data);
}

/** Draw the last data again, unless the viewer has gone to another screen since. */
function redraw(problem) {
  keepingFocus(() => frame(location.hash === shown.hash && screen(shown.data), problem));
}

function show(data) {
  if (!history.state) history.replaceState(Math.random(), "");
  const before = shown;
  shown = { hash: location.hash, entry: history.state, data };
  if (shown.entry === before.entry) return redraw();
  scrolls.set(before.entry, scrollY);
  frame(screen(data));
  scrollTo(0, scrolls.get(shown.entry) ?? 0);
}

function refuse() {
  if (localStorage.session) refusal = "This session has ended.";
  localStorage.removeItem("session");
  if (location.hash) localStorage.wanted = location.hash;
  shown = {};
  patch(document.body, [
    h(
      "main.refused",
      h("img", { src: "icon.svg", alt: "" }),
      h("h1", "This dashboard is private"),
      h("p", refusal),
      h("p", code("gcs dashboard"), " prints a new link."),
    ),
  ]);
}

async function refresh() {
  const [, code] = location.hash.match(/^#code=(.*)/) ?? [];
  if (code) await signIn(code);
  clearTimeout(timer);
  const turn = ++latest;
  if (!localStorage.session) return refuse();
  if (!document.querySelector(".top")) frame(empty("Loading…"));
  const { hash } = location;
  timer = setTimeout(() => redraw("The dashboard's server is slow to answer."), STALL_MS);
  const { status, body } = await call("GET", apiPath(), localStorage.session);
  if (turn !== latest || hash !== location.hash) return;
  clearTimeout(timer);
  if (status === 401) return refuse();
  if (status === 0) redraw(NO_ANSWER);
  else if (status >= 500) redraw(`${capital(body.error)}. Trying again.`);
  else show({ ...body, status });
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", refresh);
// Another tab has signed in.
addEventListener("storage", ({ key, newValue }) => key === "session" && newValue && refresh());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
