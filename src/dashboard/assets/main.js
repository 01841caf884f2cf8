// Shows the view that the address names.

import { darkScheme } from "./colours.js";
import { fill, h } from "./dom.js";
import { heading } from "./format.js";
import { currentRoute } from "./route.js";
import { watchStatus } from "./status.js";
import { timeline } from "./timeline/view.js";
import { findings } from "./views/findings.js";
import { incident } from "./views/incident.js";
import { incidents } from "./views/incidents.js";
import { request } from "./views/request.js";
import { requests } from "./views/requests.js";

/** @type {Record<string, import("./types.js").View>} */
const VIEWS = { timeline, requests, request, incidents, incident, findings };
let leaving = new AbortController();

function showView() {
  leaving.abort();
  leaving = new AbortController();
  const { view, query } = currentRoute();
  const name = Object.hasOwn(VIEWS, view) ? view : "timeline";
  document.title = `${heading(name)} · gpuspan`;
  for (const tab of document.querySelectorAll("nav a"))
    tab.ariaCurrent = tab.hash.startsWith(`#/${name}`) ? "page" : null;
  const root = h("div.view");
  fill(document.querySelector("main"), root);
  scrollTo(0, 0);
  VIEWS[name](root, query, leaving.signal);
}

await watchStatus();
addEventListener("hashchange", showView);
darkScheme.addEventListener("change", showView);
showView();
