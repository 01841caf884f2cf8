// The requests: totals, then a table that is sorted, filtered and paged by the server.

import { get, watch } from "../api.js";
import { fill, h } from "../dom.js";
import { blockedMs, count, duration, energy, moment, size, startOf, userName, words } from "../format.js";
import { empty, outcomeBadge, requestLink, select, showFailure, table } from "../parts.js";
import { remember } from "../route.js";
import { noRequestsYet, status, whileLive } from "../status.js";
import { periodPicker } from "./period.js";
import { totalsCards } from "./totals.js";

const PAGE_ROWS = 50;
const OUTCOMES = ["ok", "error", "cancelled", "abandoned", "rejected", "crashed"];
const SETTINGS = ["name", "user", "outcome", "label", "min_ms", "sort", "ascending", "offset"];
const figure = (key, format) => (row) => format(row.attributes[key]);

const COLUMNS = [
  { title: "Started", sort: "start", kind: "text", cell: (row) => moment(startOf(row)) },
  { title: "Request", kind: "name", cell: requestLink },
  { title: "User", kind: "name", cell: (row) => (row.user ? userName(row.user) : null) },
  { title: "Outcome", kind: "name", cell: outcome },
  { title: "Duration", sort: "duration", cell: (row) => duration(row.duration_ms) },
  { title: "Queued", sort: "queue", cell: figure("gradio.queue_ms", duration) },
  { title: "GPU time", sort: "gpu", cell: gpuTime },
  { title: "Blocked", sort: "wait", cell: (row) => duration(blockedMs(row.attributes)) },
  { title: "Blocked others", sort: "wait-caused", cell: figure("gpu.wait.caused_ms", duration) },
  { title: "Memory", sort: "memory", cell: figure("gpu.memory.peak_bytes", size) },
  { title: "Energy", sort: "energy", cell: figure("gpu.energy_j", energy) },
];

/** @type {import("../types.js").View} */
export function requests(root, query, signal) {
  const settings = Object.fromEntries(SETTINGS.map((key) => [key, query.get(key)]));
  const period = periodPicker(query, () => {
    change({});
    reloadTotals();
  });
  const input = (key, placeholder, type = "search") => {
    const oninput = ({ target }) => target.validity.valid && change({ [key]: target.value });
    return h("input", {
      type,
      min: 0,
      step: "any",
      placeholder,
      ariaLabel: placeholder,
      value: settings[key] ?? "",
      oninput,
    });
  };
  const inputs = {
    name: input("name", "Function"),
    user: input("user", "User"),
    label: input("label", "Label"),
    min: input("min_ms", "At least, ms", "number"),
  };
  const outcomes = select(
    "Outcome",
    [["", "Any outcome"], ...OUTCOMES.map((name) => [name, name])],
    settings.outcome,
    (outcome) => change({ outcome }),
  );
  const [totals, list] = [h("div.columns.totals"), h("div")];
  const filters = h("div.toolbar.filters", Object.values(inputs), outcomes);
  fill(
    root,
    h("div.toolbar", h("h1", "Requests"), h("span.spacer"), period.element),
    totals,
    h("section.card.flush", filters, list),
  );

  function change(changes) {
    Object.assign(settings, { offset: null }, changes);
    remember("requests", { ...period.setting(), ...settings });
    reloadList();
  }

  function sortable(column) {
    if (!column.sort) return column;
    const isCurrent = column.sort === (settings.sort ?? "start");
    const onclick = () => change({ sort: column.sort, ascending: isCurrent && !settings.ascending });
    return {
      ...column,
      title: h("button.link", { onclick }, column.title),
      order: isCurrent ? (settings.ascending ? "ascending" : "descending") : null,
    };
  }

  function showList({ rows, has_more }) {
    const offset = Number(settings.offset);
    if (!rows.length && !offset)
      return fill(
        list,
        status.latest
          ? empty("No request matches", "Clear a filter, or choose a longer period.")
          : noRequestsYet(),
      );
    const turn = (text, to, isPossible) =>
      h(
        "button",
        { disabled: !isPossible, onclick: () => change({ offset: Math.max(0, to) || null }) },
        text,
      );
    const pages = h(
      "div.group",
      turn("Previous", offset - PAGE_ROWS, offset > 0),
      turn("Next", offset + PAGE_ROWS, has_more),
    );
    const place = h(
      "span.hint",
      rows.length ? `${count(offset + 1)} to ${count(offset + rows.length)}` : "No more requests",
    );
    fill(list, table(COLUMNS.map(sortable), rows), h("div.toolbar.pager", place, h("span.spacer"), pages));
  }

  function showTotals(answer) {
    const tables = () => [...totals.querySelectorAll(".scroll")];
    const scrolled = tables().map((table) => table.scrollTop);
    fill(totals, totalsCards(answer, pick));
    tables().forEach((table, place) => (table.scrollTop = scrolled[place] ?? 0));
  }

  function pick(filter, key) {
    inputs[filter].value = key;
    change({ [filter]: key });
  }

  const reloadList = watch({
    load: async () => ({
      ...(await get("requests", { ...period.range(), ...settings, limit: PAGE_ROWS })),
      hasAny: Boolean(status.latest),
    }),
    show: showList,
    fail: (error) => showFailure(list, error),
    // Later pages hold still while they are read.
    pause: () => (settings.offset ? Infinity : whileLive(2000)),
    signal,
  });
  const reloadTotals = watch({
    load: () => get("totals", period.range()),
    show: showTotals,
    fail: (error) => showFailure(totals, error),
    pause: () => whileLive(3000),
    signal,
  });
}

function outcome({ attributes }) {
  return [outcomeBadge(attributes["gpuspan.outcome"]), " ", h("span.hint", words(attributes["error.type"]))];
}

function gpuTime({ attributes }) {
  const [ms, method] = [attributes["gpu.time_ms"], attributes["gpu.time.method"]];
  const mark = { estimate: "≈ ", batch_share: "≈ ", sampled: "≈ ", events: "≤ " }[method] ?? "";
  return ms == null ? null : h("span", { title: `Method: ${words(method)}` }, mark + duration(ms));
}
