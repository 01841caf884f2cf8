// One request.

import { get, watch } from "../api.js";
import { fill, h, prose } from "../dom.js";
import {
  WAITING_PLACES,
  blockedMs,
  cost,
  count,
  counted,
  duration,
  energy,
  failure,
  functionName,
  moment,
  percent,
  ratio,
  size,
  startOf,
  userName,
  watts,
  words,
} from "../format.js";
import {
  card,
  empty,
  facts,
  outcomeBadge,
  requestLink,
  showFailure,
  table,
  tiles,
  timelineButton,
  userColumn,
} from "../parts.js";
import { href } from "../route.js";
import { canOpen, saved } from "../saved.js";
import { status, whileLive } from "../status.js";
import { imports } from "./imports.js";
import { breakdown, topKernels, waterfall } from "./request-time.js";

/** @typedef {import("../types.js").Job} Job */

const METHODS = {
  batch_share: "its share of a batch",
  sampled: "a forecast, within 5%",
  events: "at most, by CUDA events",
  estimate: "estimated from utilization",
};
const SAMPLED =
  "It was sampled: its kernels were counted, and their times and its blocking are forecasts. `gpuspan run --timing kernels` records them all.";
const PAUSED =
  "Its kernels are not listed, because the app's own profiler had CUPTI, or their forecasts or records failed.";

/** @type {import("../types.js").View} */
export function request(root, query, signal) {
  const trace = query.get("trace") ?? "";
  let isFound = false;
  watch({
    async load() {
      const jobs = await get("request", { trace, span: query.get("span"), at: query.get("at") });
      return { jobs, isOpen: !jobs.length && status.live?.jobs.some((job) => job.trace_id === trace) };
    },
    show({ jobs, isOpen }) {
      isFound = jobs.length > 0;
      if (isFound) return fill(root, describe(jobs));
      const absent = isOpen
        ? empty("This request is still running", "Its figures appear here when it ends.")
        : empty(
            "This request is not in the history",
            "If it has only just ended, it appears here in a moment. Old ones make room for new ones.",
          );
      fill(root, h("section.card", absent));
    },
    fail: (error) => showFailure(root, error),
    pause: () => (isFound ? Infinity : whileLive(500)),
    signal,
  });
}

/** @param {string} [id] */
function incidentLink(id) {
  return id && canOpen("incident", { id }) && [" ", h("a", { href: href("incident", { id }) }, "Open the incident")];
}

/** @param {string} trace */
function traceButton(trace) {
  const link = {
    href: status.trace_url?.replaceAll("{trace_id}", trace),
    target: "_blank",
    rel: "noreferrer",
    title: "In the back end that --trace-url names",
  };
  return link.href && h("a.button", link, "Open the trace ↗");
}

/** A caller's trace may hold several jobs. The one that was asked for comes first. @param {Job[]} ofTrace */
function describe([job, ...others]) {
  const { attributes, trace_id } = job;
  const incident = attributes["gpuspan.incident.id"];
  const byline = [!saved && (attributes["gpuspan.import.file"] ?? userName(job.user)), moment(startOf(job)), "trace "];
  const value = (given) => (typeof given === "string" ? given : JSON.stringify(given));
  return [
    h(
      "div.toolbar",
      h("h1", functionName(job.name)),
      outcomeBadge(attributes["gpuspan.outcome"], Boolean(job.caused_incident)),
      attributes["gpuspan.import.file"] && h("span.badge.plain", "imported"),
      job.caused_incident && h("span.badge.bad", "caused an incident"),
      attributes["error.type"] && h("span.failed", failure(attributes)),
      h("span.spacer"),
      timelineButton(startOf(job), job.duration_ms, trace_id),
      traceButton(trace_id),
    ),
    h("p.byline", byline.filter(Boolean).join(" · "), h("span.mono", trace_id)),
    h("p.verdict", prose(job.verdict), job.caused_incident !== incident && incidentLink(job.caused_incident)),
    incident && h("p.callout", prose(attributes["gpuspan.incident.explanation"]), incidentLink(incident)),
    attributes["gpuspan.incomplete"] &&
      h("p.notice", "Records were lost or its end was not seen, so these figures may be too low."),
    attributes["gpu.time.method"] === "sampled" && h("p.notice", prose(SAMPLED)),
    attributes["gpuspan.probe.paused"] && h("p.notice", PAUSED),
    figures(job),
    imports(job),
    breakdown(job),
    waterfall(job),
    h(
      "div.columns",
      h("div.view", topKernels(job)),
      h("div.view", !attributes["gpuspan.import.file"] && blockers(job), engine(attributes), memory(attributes), device(attributes)),
    ),
    others.length > 0 && card("Other requests in this trace", h("div.entries", others.map(requestLink))),
    h(
      "details.card",
      h("summary", "All attributes"),
      facts(Object.entries(attributes).map(([key, given]) => [key, value(given)])),
    ),
  ];
}

function figures({ attributes, duration_ms }) {
  const kernels = attributes["gpu.kernel.count"];
  const caused = duration(attributes["gpu.wait.caused_ms"]);
  return tiles([
    [
      "Duration",
      duration(duration_ms),
      attributes["gradio.queue_ms"] != null && `${duration(attributes["gradio.queue_ms"])} of it queued`,
    ],
    [
      "Real-time factor",
      ratio(attributes["gpuspan.real_time_factor"]),
      `for ${duration(1000 * attributes["gpuspan.input.audio_seconds"])} of audio`,
    ],
    [
      "GPU time",
      duration(attributes["gpu.time_ms"]),
      METHODS[attributes["gpu.time.method"]] ?? (kernels != null && counted(kernels, "kernel")),
    ],
    ["Blocked", duration(blockedMs(attributes)), caused && `it blocked others for ${caused}`],
    ["Peak memory", size(attributes["gpu.memory.peak_bytes"]), "its own allocations"],
    ["Energy", energy(attributes["gpu.energy_j"]), "its share, above idle"],
    ["Cost", cost(attributes["gpu.cost"]), prose("of its GPU time, in the currency of `--price-per-hour`")],
  ]);
}

function blockers({ links = [], attributes, users_by_span = {} }) {
  const kindOf = (link) => link.attributes["gpuspan.link.kind"];
  const waited = ({ attributes: of }) =>
    of["gradio.queue_ms"] ?? of["gpuspan.app.wait_ms"] ?? of["gpuspan.guard.wait_ms"] ?? blockedMs(of);
  const rows = links
    .filter((link) => kindOf(link) in WAITING_PLACES)
    .sort((a, b) => waited(b) - waited(a));
  const columns = [
    {
      title: "Request",
      kind: "name",
      cell: (link) => requestLink({ ...link, name: link.attributes["gpuspan.link.name"] }),
    },
    userColumn(rows, (link) => users_by_span[link.span_id]),
    {
      title: "Where",
      kind: "text",
      cell: (link) => WAITING_PLACES[kindOf(link)],
    },
    { title: "For", cell: (link) => duration(waited(link)) },
  ];
  const queued = attributes["gradio.queue_ms"];
  const behindEach = rows.filter((link) => kindOf(link) === "queue").map(waited);
  const overlap =
    behindEach.reduce((sum, ms) => sum + ms, 0) > queued + 1 &&
    `It was queued for ${duration(queued)} in all. Those ahead of it ran side by side, so their times overlap.`;
  const pid = attributes["gpu.neighbour.pid"];
  const neighbour =
    pid != null &&
    `Another process, ${attributes["gpu.neighbour.name"] ?? "unnamed"} (pid ${pid}), used ${percent(attributes["gpu.neighbour.utilization"])} of the GPU meanwhile.`;
  const nobody =
    attributes["gpu.wait_ms"] == null
      ? "Unknown on the GPU, since its kernels were not recorded."
      : "No other request.";
  return card(
    "Who made it wait",
    rows.length ? table(columns, rows) : h("p.hint", nobody),
    overlap && h("p.hint", overlap),
    neighbour && h("p", neighbour),
  );
}

function factsCard(title, pairs) {
  return pairs.some(([, value]) => value) && card(title, facts(pairs));
}

function engine(attributes) {
  return factsCard("In the engine", [
    ["Reading its prompt", duration(attributes["gpu.time.prefill_ms"])],
    ["Generating", duration(attributes["gpu.time.decode_ms"])],
    ["Steps", count(attributes["gpuspan.engine.steps"])],
    ["Mean batch size", attributes["gpuspan.engine.batch_size.mean"]?.toFixed(1)],
    ["Tokens from the cache", count(attributes["gpuspan.engine.cached_tokens"])],
    ["Preemptions", count(attributes["gpuspan.engine.preemptions"])],
    ["KV cache, at most", size(attributes["gpuspan.engine.kv_cache.peak_bytes"])],
  ]);
}

function memory(attributes) {
  const [used, room] = [
    size(attributes["gpu.device.memory.peak_bytes"]),
    size(attributes["gpu.device.memory.total_bytes"]),
  ];
  return factsCard("Memory", [
    ["Its own, at most", size(attributes["gpu.memory.peak_bytes"])],
    ["Still held at its end", size(attributes["gpu.memory.retained_bytes"])],
    ["PyTorch's pool, allocated", size(attributes["gpu.memory.pool.allocated_bytes"])],
    ["PyTorch's pool, reserved", size(attributes["gpu.memory.pool.reserved_bytes"])],
    ["The whole device", used && room ? `${used} of ${room}` : used],
  ]);
}

function device(attributes) {
  const temperature = attributes["gpu.device.temperature.max_c"];
  return factsCard("The device meanwhile", [
    ["Name", attributes["gpu.device.name"]],
    ["Mean utilization", percent(attributes["gpu.device.utilization.mean"])],
    ["Mean power", watts(attributes["gpu.device.power.mean_w"])],
    ["Highest temperature", temperature != null && `${temperature} °C`],
    ["Throttled by", words(attributes["gpu.device.throttle_reasons"]?.join(", "))],
    ["Other requests at once", attributes["gpu.device.name"] && count(attributes["gpu.concurrent_requests"])],
  ]);
}
