// What both pages need of the server: its address, the key, and its errors in words.

import { byId } from "./dom.js";

const TIMEOUT_MS = 5000;

// Relative to this file, so that any prefix of a proxy is kept.
export const ROOT = new URL("..", import.meta.url);

// An error whose message is fit to show. Any other means that the connection failed.
export class Refusal extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }

  static of({ error }, status) {
    return new Refusal(error.message ?? error, status, error.code);
  }
}

export const explain = (error) => (error instanceof Refusal ? error.message : "The server does not answer.");
export const storedKey = () => sessionStorage.getItem("key");

export async function call(path, options = {}) {
  const key = storedKey();
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(new URL(path, ROOT), { ...options, headers });
  const { ok, status } = response;
  if (ok) return response;
  if (status === 401) {
    throw new Refusal(key ? "The server does not know that key." : "This server needs an API key.", status);
  }
  const body = await response.json().catch(() => null);
  if (body?.error) throw Refusal.of(body, status);
  throw new Refusal(`The server does not answer: a proxy in front of it says ${status}.`, status);
}

export const read = async (path) => (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();

export function whenKeyIsGiven(retry) {
  byId("unlock").addEventListener("submit", (event) => {
    event.preventDefault();
    // A header holds bytes, so a key outside ASCII goes as its UTF-8.
    sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
    byId("key").value = "";
    retry();
  });
}
