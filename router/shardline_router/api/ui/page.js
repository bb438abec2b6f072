// All text reaches the page through textContent and append: nothing here parses markup.

const POLL_MS = 1000;
const SPEED_POINTS = 60;
const SHOWN = { running: 12, success: 12, failed: 4 };
const REPLY_TOKENS = 256;
const STAGE_NAMES = {
  queue_batch_size: "queue: batch size",
  queue_kv_memory: "queue: KV memory",
  queue_concat_policy: "queue: concat policy",
  queue_delay: "queue: delay",
  queue_step: "queue: running step",
  queue_restart: "queue: restart",
  prefill_wait: "prefill: waits for budget",
};

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const count = (number) => Math.round(number).toLocaleString("en");
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`);
const stageName = (stage) => STAGE_NAMES[stage] ?? stage;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  byId("unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    throw new Error(key ? "The server does not know that key." : "This server needs an API key.");
  }
  if (!response.ok) throw new Error(messageOf(await response.json()));
  return response;
}

const messageOf = ({ error }) => error.message ?? error;

// The load

const panels = new Map(); // by model

function showModel(status, clock) {
  if (!panels.has(status.model)) {
    panels.set(status.model, { node: byId("models").appendChild(fromTemplate("model")), speeds: [] });
  }
  const panel = panels.get(status.model);
  const part = (selector) => panel.node.querySelector(selector);
  part("h2").textContent = status.model;
  if (part(".sentence").textContent !== status.sentence) {
    const pieces = status.sentence.split(/(--[a-z-]+)/);
    part(".sentence").replaceChildren(...pieces.map((text, i) => (i % 2 ? element("code", "", text) : text)));
  }
  part(".tiles").replaceChildren(...status.meters.map(meterTile), part(".speed"));

  if (clock > panel.clock && status.produced >= panel.produced) {
    const speed = (status.produced - panel.produced) / (clock - panel.clock);
    panel.speeds = [...panel.speeds, speed].slice(-SPEED_POINTS);
  }
  Object.assign(panel, { clock, produced: status.produced });
  const { speeds } = panel;
  const [top, gap] = [Math.max(1, ...speeds), 120 / Math.max(1, speeds.length - 1)];
  part(".speed .label").textContent = `${status.unit}/s`;
  part(".speed b").textContent = speeds.length ? count(speeds.at(-1)) : "…";
  part("polyline").setAttribute("points", speeds.map((y, x) => `${x * gap},${30 - (28 * y) / top}`).join(" "));
}

function meterTile({ label, used, limit, flag }) {
  const tile = fromTemplate("meter");
  tile.classList.toggle("full", limit > 0 && used >= 0.95 * limit);
  tile.querySelector(".label").textContent = label;
  tile.querySelector("b").textContent = count(used) + (limit === null ? ", no limit" : ` of ${count(limit)}`);
  tile.querySelector(".fill").style.width = `${limit ? (100 * used) / limit : 0}%`;
  tile.querySelector("code").textContent = flag;
  return tile;
}

// The requests

function showRequests(newestFirst) {
  const room = { ...SHOWN };
  const kind = ({ outcome }) => (outcome in SHOWN ? outcome : "failed");
  const running = newestFirst.filter((each) => kind(each) === "running");
  const bothEnds = new Set([...running.slice(0, SHOWN.running / 2), ...running.slice(-SHOWN.running / 2)]);
  const shown = newestFirst.filter((each) => (kind(each) === "running" ? bothEnds.has(each) : room[kind(each)]-- > 0));
  const longest = Math.max(...shown.map((each) => each.total_ms));
  const stages = new Set(shown.flatMap((each) => Object.keys(each.stages_ms).map(kindOfStage)));
  byId("requests").replaceChildren(...shown.map((each) => requestRow(each, kind(each), longest)));
  byId("legend").replaceChildren(...[...stages].map((each) => element("li", "", swatch(each), stageName(each))));
  byId("none").hidden = shown.length > 0;
}

const kindOfStage = (stage) => stage.split(".").at(-1); // a pipeline's are <step>.<stage>

function swatch(stage) {
  const span = element("span", "");
  span.dataset.stage = kindOfStage(stage);
  return span;
}

function requestRow(request, kind, longest) {
  const bar = element("div", "bar");
  bar.style.width = `${(100 * request.total_ms) / longest}%`;
  for (const [stage, ms] of Object.entries(request.stages_ms)) {
    const part = bar.appendChild(swatch(stage));
    part.style.width = `${(100 * ms) / request.total_ms}%`;
    part.title = `${stageName(stage)}: ${duration(ms)}`;
  }
  const size = "generated_tokens" in request ? `${request.prompt_tokens} → ${request.generated_tokens}` : request.rows;
  const id = element("td", "id", request.id.slice(0, 8));
  const state = element("td", kind, request.stage ? stageName(request.stage) : request.outcome);
  id.title = `${request.id}\n${request.route}\n${request.model}`;
  state.title = request.reason ?? "";
  return element(
    "tr",
    "",
    id,
    state,
    element("td", "number", size ?? ""),
    element("td", "stages", bar),
    element("td", "number", duration(request.total_ms)),
  );
}

async function poll() {
  try {
    const read = async (path) => (await call(path, { signal: AbortSignal.timeout(10 * POLL_MS) })).json();
    const { models, clock } = await read("debug/status");
    const requests = await read("debug/requests");
    models.forEach((status) => showModel(status, clock));
    if (!byId("paused").checked) showRequests(requests);
    chatModel = models.find((status) => status.unit === "tokens")?.model;
    byId("chat").hidden = chatModel === undefined;
    byId("trouble").textContent = "";
  } catch (error) {
    byId("trouble").textContent = error.name === "Error" ? error.message : "The server does not answer.";
  }
}

// The chat

let chatModel;
let history = [];
let replying = null; // the AbortController of the reply in progress

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    yield* events.filter((text) => text.startsWith("data: {")).map((text) => JSON.parse(text.slice(6)));
  }
}

async function ask(content) {
  const box = byId("messages");
  const [kept, question, reply] = [history, { role: "user", content }, element("p", "assistant")];
  const show = (parent, ...nodes) => {
    parent.append(...nodes);
    box.scrollTop = box.scrollHeight;
  };
  show(box, element("p", "user", content), reply);
  replying = new AbortController();
  byId("send").textContent = "Stop";
  try {
    const body = { model: chatModel, messages: [...kept, question], stream: true, ...(await replyLimit()) };
    const options = { method: "POST", body: JSON.stringify(body), signal: replying.signal };
    for await (const event of eventsOf(await call("v1/chat/completions", options))) {
      if (event.error) throw new Error(messageOf(event));
      show(reply, event.choices[0]?.delta.content ?? "");
    }
  } catch (error) {
    if (error.name !== "AbortError") show(box, element("p", "failed", error.message));
  }
  if (reply.textContent) kept.push(question, { role: "assistant", content: reply.textContent });
  else reply.remove();
  replying = null;
  byId("send").textContent = "Send";
}

// Under a small --max-total-tokens a fixed limit would be refused, and none is needed.
async function replyLimit() {
  const info = await (await call("info")).json();
  return info.max_total_tokens < 4 * REPLY_TOKENS ? {} : { max_tokens: REPLY_TOKENS };
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("prompt").value.trim();
  if (replying) return replying.abort();
  byId("prompt").value = "";
  if (content) ask(content);
});

byId("clear").addEventListener("click", () => {
  replying?.abort();
  history = [];
  byId("messages").replaceChildren();
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes, so a key outside ASCII goes as its UTF-8.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
  byId("key").value = "";
  poll();
});

for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
