// The chat box. A message that is sent during a reply waits its turn.

import { byId, fromTemplate, reconcile, write } from "./dom.js";
import { Refusal, call } from "./server.js";

const box = byId("messages");

let conversation = begin();
let replying = null; // the AbortController of the reply in progress

function begin() {
  return { messages: [], turns: Promise.resolve() };
}

// The models that generate, and their adapters.
export function showChoices(statuses, cards) {
  const generators = statuses.filter(({ unit }) => unit === "tokens").map(({ model }) => model);
  const names = [...generators, ...cards.filter(({ parent }) => parent).map(({ id }) => id)];
  byId("chat").hidden = names.length === 0;
  reconcile(byId("choice"), names, {
    key: (name) => name,
    make: (name) => new Option(name, name),
    show() {},
  });
}

// The box follows new text, unless the user has scrolled back.
function following(change) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

function send(content) {
  const turn = box.appendChild(fromTemplate("turn"));
  const own = conversation;
  write(turn.querySelector(".user"), content);
  box.scrollTop = box.scrollHeight;
  own.turns = own.turns.then(() => own === conversation && answer(own.messages, content, turn));
}

async function answer(messages, content, turn) {
  const part = (selector) => turn.querySelector(selector);
  const question = { role: "user", content };
  replying = new AbortController();
  byId("stop").disabled = false;
  turn.dataset.state = "replying";
  write(part(".ending span"), "");
  let [state, ending] = ["ended", ""];
  try {
    const finish = await stream([...messages, question], replying.signal, (delta) => {
      part(".reasoning").hidden &&= !delta.reasoning_content;
      if (delta.reasoning_content) part(".reasoning p").append(delta.reasoning_content);
      if (delta.content) part(".assistant").append(delta.content);
    });
    if (finish === "length") ending = "Cut off: the context is full. Clear the chat to start again.";
    else if (!part(".assistant").textContent) ending = "The model wrote no reply.";
  } catch (error) {
    [state, ending] = replying.signal.aborted ? ["ended", "Stopped."] : ["failed", explainFailure(error)];
  }
  if (state === "ended") messages.push(question, { role: "assistant", content: part(".assistant").textContent });
  following(() => {
    turn.dataset.state = state;
    part(".ending span").textContent = ending;
  });
  replying = null;
  byId("stop").disabled = true;
}

function explainFailure(error) {
  if (!(error instanceof Refusal)) return "The connection to the server was lost.";
  if (error.code !== "context_length_exceeded") return error.message;
  return "The conversation is too long for this model. Clear the chat, or send a shorter message.";
}

// Returns the finish reason. With no `max_tokens`, a reply may use all the room that is left.
async function stream(messages, signal, show) {
  const body = JSON.stringify({ model: byId("choice").value, messages, stream: true, separate_reasoning: true });
  let finish = null;
  for await (const event of eventsOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw Refusal.of(event);
    following(() => show(event.choices[0].delta));
    finish = event.choices[0].finish_reason;
  }
  if (!finish) throw new Error("the stream ended early");
  return finish;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    yield* events.filter((text) => text.startsWith("data: {")).map((text) => JSON.parse(text.slice(6)));
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("prompt").value.trim();
  byId("prompt").value = "";
  if (content) send(content);
});

// A turn that failed is no part of the conversation, so trying it again puts it last.
box.addEventListener("click", ({ target, detail }) => {
  if (!target.matches(".retry") || detail > 1) return;
  const turn = target.closest(".turn");
  turn.remove();
  send(turn.querySelector(".user").textContent);
});

byId("stop").addEventListener("click", ({ detail }) => detail > 1 || replying?.abort());

byId("clear").addEventListener("click", () => {
  replying?.abort();
  conversation = begin();
  box.replaceChildren();
});
