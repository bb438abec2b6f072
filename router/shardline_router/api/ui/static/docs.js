// Fetches the OpenAPI document, with a key if the server wants one, and hands both to Swagger UI.

import { byId } from "../ui/dom.js";
import { ROOT, explain, read, storedKey, whenKeyIsGiven } from "../ui/server.js";

function show(document) {
  const spec = { ...document, servers: [{ url: ROOT.href.replace(/\/$/, "") }] };
  const file = new Blob([JSON.stringify(spec, null, 2)], { type: "application/json" });
  Object.assign(byId("download"), { href: URL.createObjectURL(file), hidden: false });
  const viewer = SwaggerUIBundle({
    spec,
    domNode: byId("viewer"),
    deepLinking: true,
    tryItOutEnabled: true,
    displayRequestDuration: true,
    validatorUrl: null,
  });
  if (storedKey()) viewer.preauthorizeApiKey("key", storedKey());
}

async function load() {
  const outcome = await read("api-doc/openapi.json").catch((error) => error);
  const failed = outcome instanceof Error;
  byId("unlock").hidden = outcome.status !== 401;
  byId("trouble").textContent = failed ? explain(outcome) : "";
  if (!failed) show(outcome);
}

whenKeyIsGiven(load);
load();
