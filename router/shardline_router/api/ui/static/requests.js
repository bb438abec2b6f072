// The recent requests: a bar for each, which opens to give its times in figures.

import { byId, count, element, fromTemplate, isSelected, reconcile, write } from "./dom.js";
import { read } from "./server.js";

const SHOWN = { running: 12, success: 12, failed: 4 };
const STAGE_NAMES = {
  queue_kv_memory: "queue: KV memory",
  queue_step: "queue: running step",
  queue_share: "queue: key's share",
  queue_adapter: "queue: adapter slot",
  prefill_wait: "prefill: waits for budget",
};
const UNLISTED = ["stages_ms", "stage", "age_ms"];

const list = byId("requests");
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`);
const stageName = (stage) => STAGE_NAMES[stage] ?? stage.replace(/^queue_/, "queue: ").replaceAll("_", " ");
const kindOfStage = (stage) => stage.split(".").at(-1); // a pipeline's are <step>.<stage>
const kindOf = ({ outcome }) => (outcome in SHOWN ? outcome : "failed");
const searched = () => byId("search").value.trim();
const isBeingRead = (row) => row.open || isSelected(row);

let shown = [];
let shownFor = ""; // the search that they answer

// Under a reader's eye no row comes or goes, but those in progress are kept up to date.
export async function refreshRequests() {
  const search = searched();
  const isPaused = () => byId("paused").checked && search === shownFor;
  const isHeld = () => search === shownFor && [...list.children].some(isBeingRead);
  if (isHeld() && !isPaused()) {
    shown = await Promise.all(shown.map(upToDate));
  } else if (!isPaused()) {
    const found = await read(search ? `debug/requests?${new URLSearchParams({ search })}` : "debug/requests");
    if (!isHeld() && !isPaused()) [shown, shownFor] = [search ? found : sample(found), search];
  }
  draw();
  write(byId("note"), note(isPaused(), isHeld()));
}

function note(isPaused, isHeld) {
  if (isPaused) return "Paused: new requests are not shown.";
  if (shownFor) return shown.length ? "" : "No request that is still kept has that id.";
  if (isHeld) return "The list waits while a row is open or selected.";
  return shown.length ? "" : "None yet.";
}

async function upToDate(request) {
  if (request.outcome !== "running") return request;
  return read(`debug/requests/${request.id}`).catch((error) => {
    if (error.status !== 404) throw error;
    return { ...request, outcome: "no longer kept", stage: undefined };
  });
}

// The oldest and the newest in progress, and the last that ended in each way.
function sample(newestFirst) {
  const room = { ...SHOWN };
  const running = newestFirst.filter((each) => kindOf(each) === "running");
  const bothEnds = new Set([...running.slice(0, SHOWN.running / 2), ...running.slice(-SHOWN.running / 2)]);
  return newestFirst.filter((each) => (kindOf(each) === "running" ? bothEnds.has(each) : room[kindOf(each)]-- > 0));
}

function draw() {
  const longest = Math.max(...shown.map((each) => each.total_ms));
  reconcile(list, shown, {
    key: (request) => request.id,
    make: () => Object.assign(fromTemplate("request"), { open: shownFor !== "" && shown.length === 1 }),
    show: (row, request) => showRow(row, request, longest),
    keeps: (row) => row.contains(document.activeElement),
  });
  const stages = new Set(shown.flatMap((each) => Object.keys(each.stages_ms).map(kindOfStage)));
  reconcile(byId("legend"), [...stages].sort(), {
    key: (stage) => stage,
    make: (stage) => element("li", "", swatch(stage), stageName(stage)),
    show() {},
  });
}

function swatch(stage) {
  const span = element("span", "");
  span.dataset.stage = kindOfStage(stage);
  return span;
}

function showRow(row, request, longest) {
  const part = (selector) => row.querySelector(selector);
  const { prompt_tokens, generated_tokens, rows, total_ms } = request;
  const stages = Object.entries(request.stages_ms);
  const byName = ([name]) => name;
  row.dataset.kind = kindOf(request);
  write(part(".id"), request.id.slice(0, 8));
  write(part(".state"), request.stage ? stageName(request.stage) : request.outcome);
  write(part(".size"), generated_tokens === undefined ? `${rows ?? ""}` : `${prompt_tokens} → ${generated_tokens}`);
  write(part(".total"), duration(total_ms));
  part(".bar").style.width = `${(100 * total_ms) / longest}%`;
  reconcile(part(".bar"), stages, {
    key: byName,
    make: ([stage]) => swatch(stage),
    show(span, [stage, ms]) {
      span.style.width = `${(100 * ms) / total_ms}%`;
      span.title = `${stageName(stage)}: ${duration(ms)}`;
    },
  });
  reconcile(part(".times"), stages, {
    key: byName,
    make: ([stage]) => pair(swatch(stage), stageName(stage)),
    show: (node, [, ms]) => write(node.lastChild, duration(ms)),
  });
  reconcile(part(".facts"), Object.entries(request).filter(([name]) => !UNLISTED.includes(name)), {
    key: byName,
    make: ([name]) => pair(name.replace(/_ms$/, "").replaceAll("_", " ")),
    show: (node, [name, value]) => write(node.lastChild, worded(name, value)),
  });
}

const pair = (...term) => element("div", "", element("dt", "", ...term), element("dd", ""));

function worded(name, value) {
  if (typeof value !== "number") return `${value}`;
  return name.endsWith("_ms") ? duration(value) : count(value);
}
