// Jobs, each with its attempts, its ranks and its output.

import { h } from "./dom.js";
import { capital, duration, moment, number } from "./format.js";
import { groupList } from "./groups.js";
import * as parts from "./parts.js";
import { amended, href, route } from "./route.js";

const { badge, card, code, empty, field, jobLink, pager, table } = parts;

const TONES = {
  pending: "waiting",
  running: "primary",
  succeeded: "fallback",
  failed: "trouble",
  cancelled: "paused",
};

const stateBadge = (state) => badge(TONES[state] ?? "waiting", capital(state.replace("_", " ")));
const lasted = ({ ranFor }) => (ranFor === null ? "–" : duration(ranFor));

/** The output that is on screen, and the address that it belongs to. */
let drawn = {};

export function jobs(data) {
  const { jobs, place, searched, now } = data;
  const row = (job) => [
    [jobLink(job), h("p.faint", job.owner)],
    stateBadge(job.state),
    h("time", { title: moment(job.submitTime) }, `${duration(now - job.submitTime)} ago`),
    h("time", lasted(job)),
    code(job.command),
    job.standing,
  ];
  const columns = ["Job", "State", "Submitted", "Ran for", "Command", "Detail"];
  const hint = empty("No jobs yet. ", code("gcs run -- COMMAND"), " submits one.");
  return [
    parts.filters(
      parts.choices("state", "All", Object.keys(TONES)),
      field("namespace", "Namespace"),
      field("q", "Search", { placeholder: "Name or id" }),
    ),
    card(
      route().query.array ? "Members of an array" : "Jobs",
      [parts.scope(data), searched ? `Among the latest ${number(searched)}` : "Live ones first"],
      jobs?.length
        ? [table(columns, jobs.map(row)), pager(place, jobs)]
        : parts.nothing(data, "job", hint),
    ),
  ];
}

/** The lines to draw. While the viewer has scrolled up, new ones would push away what they read. */
function steady(log) {
  const box = document.querySelector(".log");
  if (drawn.hash !== location.hash) box?.scrollTo(0, 0);
  if (!box || box.scrollTop > -1) drawn = { hash: location.hash, log };
  return drawn.log;
}

function output(log, mistake, narrowed) {
  if (!log) return empty("A job's output is hidden from this token.");
  if (!log.length) return parts.nothing({ mistake }, "output", empty("No output yet."), narrowed);
  const line = ({ rank, time, text }) =>
    h(
      `p.${rank === null ? "remark" : ""}`,
      h("span", { title: time ? moment(time) : null }, rank ?? "gcs"),
      h("samp", text),
    );
  return h(".log", { tabindex: 0 }, h("", log.map(line)));
}

function attempts({ job, attempt: chosen, ranks, place }) {
  const attemptRow = (attempt) => [
    h("a.pick", { href: amended({ attempt: String(attempt.number) }) }, `#${attempt.number}`),
    attempt.option,
    h("time", moment(attempt.launchTime)),
    h("time", lasted(attempt)),
    attempt.nodes,
    attempt.outcome ? [stateBadge(attempt.outcome), " ", attempt.cause] : "–",
  ];
  const rankRow = (rank) => [
    h("a.pick", { href: amended({ rank: String(rank.number), page: place.page }) }, rank.number),
    parts.nodeLink(rank.node),
    capital(rank.state.replace(/^\w+/, (state) => state.toLowerCase())),
  ];
  const columns = ["Attempt", "Option", "Began", "Ran for", "Nodes", "Outcome"];
  return h(
    ".columns",
    card("Attempts", "Latest first", table(columns, job.attempts.map(attemptRow))),
    card(
      "Ranks",
      chosen !== null && `Of attempt ${chosen}`,
      table(["Rank", "Node", "State"], ranks.map(rankRow)),
      pager(place, ranks),
    ),
  );
}

export function job(data) {
  const { job, groups, now } = data;
  const { id, rank, attempt } = route().query;
  const link = (view, query, text) => h("a.pick", { href: href(view, query) }, text);
  const narrowed = [attempt && `attempt ${attempt}`, rank && `rank ${rank}`].filter(Boolean);
  const extent = narrowed.length
    ? [`Only ${narrowed.join(", ")}. `, link("job", { id }, "Show all")]
    : ["The last lines. ", code("gcs logs"), " has the rest."];
  const log = steady(data.log);
  const behind = JSON.stringify(log) !== JSON.stringify(data.log);
  return [
    h(".heading", h("h1", jobLink(job), stateBadge(job.state)), h("p", capital(job.standing))),
    parts.facts({
      Id: code(job.id),
      Owner: job.owner,
      Submitted: moment(job.submitTime),
      Started: job.startTime && moment(job.startTime),
      Ended: job.endTime && moment(job.endTime),
      "Exit code": job.exitCode !== null && String(job.exitCode),
      Restarts: job.restarts[1] && job.restarts.join(" of "),
      Group: job.groupId && link("group", { id: job.groupId }, job.groupId.slice(0, 8)),
      Array: job.arrayId && link("job", { id: job.arrayId }, job.arrayId.slice(0, 8)),
      Members: job.isArray && link("jobs", { array: job.id }, "View all"),
      Command: code(job.command),
    }),
    groups.length > 0 && card("What it waits for", null, groupList(groups, now)),
    job.attempts.length > 0 && attempts(data),
    !job.isArray &&
      card(
        "Output",
        behind ? "Scroll to the end for newer lines." : extent,
        output(log, data.mistake, narrowed.length > 0),
      ),
  ];
}
