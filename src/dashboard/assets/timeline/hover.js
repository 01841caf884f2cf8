// What is under the pointer, and the details shown for it.

import { fill, h } from "../dom.js";
import { clock, duration, functionName, heading, startOf, userName } from "../format.js";
import { facts, outcomeBadge, swatch } from "../parts.js";
import { href } from "../route.js";
import { MEASURES, deviceColour, readingsAt } from "./charts.js";
import { MARKER_Y, scaleOf } from "./lanes.js";
import { total } from "./layout.js";

/**
 * @typedef {import("./lanes.js").Scene} Scene
 * @typedef {import("./gestures.js").Point} Point
 * @typedef {{job?: import("./layout.js").Placed, incident?: import("../types.js").Row, link?: string}} Target
 */

/** How near counts as on it. */
const SLACK_PIXELS = 3;

/** @param {Scene} scene @param {Point} point @returns {Target} */
export function targetAt(scene, point) {
  const { layout, incidents } = scene;
  const x = scaleOf(scene);
  const incident =
    Math.abs(point.y - MARKER_Y) < 10 &&
    incidents.findLast((row) => Math.abs(x(startOf(row)) - point.x) < 20);
  if (incident) return { incident, link: href("incident", { id: incident.span_id }) };

  const find = (slack) => {
    const covers = (from, to) => x(from) - slack <= point.x && point.x <= x(to) + slack;
    const isOnGpu = (job) => job.bar.busy?.some(([from, to]) => covers(job.start + from, job.start + to));
    const isInLane = (job) =>
      job.top <= point.y && point.y <= job.top + job.height && covers(job.start, job.end);
    return layout.jobs.findLast(point.y > layout.gpuTop ? isOnGpu : isInLane);
  };
  const job = point.y < layout.height && (find(0) ?? find(SLACK_PIXELS));
  return job ? { job, link: href("request", { trace: job.bar.trace_id, at: Math.round(job.start) }) } : {};
}

/** @param {HTMLElement} tooltip @param {Scene} scene @param {Point} point @param {Target} target @param {import("../types.js").Timeline} data */
export function showDetails(tooltip, scene, point, { job, incident }, data) {
  const time = scene.range.since + (point.x / scene.width) * (scene.range.until - scene.range.since);
  fill(tooltip, job ? ofJob(job, data.waits) : incident ? ofIncident(incident) : ofMoment(time, data.gauges));
  const { offsetWidth: width, offsetHeight: height, parentElement: surface } = tooltip;
  tooltip.style.left = `${point.x + width + 20 > scene.width ? point.x - width - 14 : point.x + 14}px`;
  tooltip.style.top = `${Math.max(0, Math.min(point.y + 14, surface.clientHeight - height - 4))}px`;
}

function ofJob({ bar, lane, start }, waits) {
  const length = (stretch) => stretch && duration(stretch[1] - stretch[0]);
  const sum = (stretches) => stretches && duration(total(stretches)) + (bar.is_sampled ? ", forecast" : "");
  const behind = waits.filter((wait) => wait.victim.trace_id === bar.trace_id);
  return [
    h("p.title", swatch(lane.colour), h("b", functionName(bar.name)), outcomeBadge(bar.outcome ?? bar.state)),
    facts([
      ["User", userName(bar.user)],
      ["Started", clock(start, "milliseconds")],
      ["Duration", duration(bar.duration_ms)],
      ["Queued", length(bar.queued)],
      ["Its kernels", sum(bar.busy)],
      ["Blocked", sum(bar.blocked)],
      ...behind.map(({ kind, blocker }) => [
        kind === "queue" ? "Queued behind" : "Mostly by",
        `${functionName(blocker.name)}, ${userName(blocker.user)}`,
      ]),
    ]),
  ];
}

function ofIncident({ name, attributes }) {
  return [h("p.title", h("b", heading(name))), h("p", attributes["gpuspan.incident.explanation"])];
}

function ofMoment(time, gauges) {
  const readings = readingsAt(gauges, time);
  const values = (step) => MEASURES.map(({ title, key, format }) => [title, format(step[key])]);
  const inOneLine = (step) => [
    [swatch(deviceColour(step.device)), `GPU ${step.device}`],
    values(step)
      .map(([, value]) => value ?? "–")
      .join(" · "),
  ];
  return [
    h("p.title", h("b", clock(time, "milliseconds"))),
    facts(readings.length === 1 ? values(readings[0]) : readings.map(inOneLine)),
  ];
}
