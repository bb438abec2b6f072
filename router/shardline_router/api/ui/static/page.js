// The live page: asks the server for its state once a second, and says when that fails.

import { showChoices } from "./chat.js";
import { byId, write } from "./dom.js";
import { showKeys, showModels } from "./load.js";
import { refreshRequests } from "./requests.js";
import { explain, read, whenKeyIsGiven } from "./server.js";

const POLL_MS = 1000;

let answeredAt = null;
let wake = () => {};

function showState(state, trouble) {
  document.body.dataset.state = state;
  document.title = state === "live" ? "Shardline" : `Shardline (${state})`;
  byId("unlock").hidden = state !== "locked";
  document.querySelector("main").hidden = answeredAt === null;
  write(byId("trouble"), trouble);
}

async function poll() {
  try {
    const [status, served] = await Promise.all([read("debug/status"), read("v1/models"), refreshRequests()]);
    showModels(status);
    showKeys(status.keys);
    showChoices(status.models, served.data);
    answeredAt = new Date();
    showState("live", "");
  } catch (error) {
    const isLocked = error.status === 401;
    if (isLocked) answeredAt = null;
    const age = answeredAt ? ` The figures are from ${answeredAt.toLocaleTimeString()}.` : "";
    showState(isLocked ? "locked" : "lost", explain(error) + age);
  }
}

whenKeyIsGiven(() => wake());
for (const id of ["search", "paused"]) byId(id).addEventListener("input", () => wake());
document.addEventListener("visibilitychange", () => wake());

// One poll at a time, so that an old answer cannot overtake a new one.
for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await poll();
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, POLL_MS))]);
}
