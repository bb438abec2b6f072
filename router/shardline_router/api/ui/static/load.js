// Each model against its limits, and each key against its own.

import { against, byId, count, element, fromTemplate, reconcile, write } from "./dom.js";

const SPEED_POINTS = 60;

const histories = new WeakMap(); // by panel

export function showModels({ models, clock }) {
  reconcile(byId("models"), models, {
    key: (status) => status.model,
    make: () => fromTemplate("model"),
    show(panel, status) {
      const part = (selector) => panel.querySelector(selector);
      write(part("h2"), status.model);
      write(part(".sentence"), status.sentence, withFlagsAsCode);
      reconcile(part(".meters"), status.meters, {
        key: (meter) => meter.label,
        make: () => fromTemplate("meter"),
        show: showMeter,
      });
      showSpeed(panel, status, clock);
    },
  });
}

const withFlagsAsCode = (sentence) =>
  sentence.split(/(--[a-z-]+)/).map((text, i) => (i % 2 ? element("code", "", text) : text));

function showMeter(tile, { label, used, limit, flag }) {
  tile.classList.toggle("full", limit > 0 && used >= 0.95 * limit);
  write(tile.querySelector(".label"), label);
  write(tile.querySelector("b"), against(used, limit) + (limit === null ? ", no limit" : ""));
  write(tile.querySelector("code"), flag);
  tile.querySelector(".fill").style.width = `${limit ? (100 * used) / limit : 0}%`;
}

function showSpeed(panel, { produced, unit }, clock) {
  const last = histories.get(panel);
  const goesOn = last && clock > last.clock && produced >= last.produced; // else the server is new
  const speeds = goesOn ? [...last.speeds, (produced - last.produced) / (clock - last.clock)] : [];
  histories.set(panel, { clock, produced, speeds: speeds.slice(1 - SPEED_POINTS) });

  const [top, gap] = [Math.max(1, ...speeds), 120 / Math.max(1, speeds.length - 1)];
  const points = speeds.map((y, x) => `${x * gap},${30 - (28 * y) / top}`);
  write(panel.querySelector(".speed .label"), `${unit}/s`);
  write(panel.querySelector(".speed b"), speeds.length ? count(speeds.at(-1)) : "…");
  panel.querySelector("polyline").setAttribute("points", points.join(" "));
}

export function showKeys(keys) {
  byId("usage").hidden = keys.length === 0;
  reconcile(byId("keys"), keys, {
    key: (key) => key.name,
    make: () => fromTemplate("key-usage"),
    show(node, key) {
      const texts = {
        name: key.name,
        share: `weight ${key.weight}` + (key.tokens_per_minute ? `, ${count(key.tokens_per_minute)} tokens/min` : ""),
        sequences: against(key.sequences, key.max_sequences),
        requests: count(key.requests),
        refused: count(key.refused),
        tokens: `${count(key.prompt_tokens)} → ${count(key.generated_tokens)}`,
      };
      for (const [name, text] of Object.entries(texts)) write(node.querySelector(`[data-field=${name}]`), text);
    },
  });
}
