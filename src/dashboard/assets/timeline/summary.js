// Says in words what the lanes show: who was in whose way, and what each user had.

import { theme } from "../colours.js";
import { h } from "../dom.js";
import { counted, duration, functionName, heading, size, userName, words } from "../format.js";
import { swatch } from "../parts.js";
import { href } from "../route.js";
import { GPU_HEIGHT, total } from "./layout.js";

/** @typedef {import("./layout.js").Layout} Layout @typedef {import("../types.js").Wait} Wait */

const HEADLINES = 3;

/** The longest wait of each pair of users, the longest first. @param {Wait[]} waits */
export function worstWaits(waits) {
  const pairs = new Set();
  const isFirst = ({ victim, blocker }) => {
    const pair = JSON.stringify([victim.user, blocker.user]);
    return !pairs.has(pair) && pairs.add(pair);
  };
  return waits.filter(isFirst).slice(0, HEADLINES);
}

/** The latest incident, then the longest waits. @param {Layout} layout @param {import("../types.js").Timeline} data */
export function headlines(layout, { waits, incidents }) {
  const who = ({ trace_id, user }) => {
    const job = layout.byTrace.get(trace_id);
    return h("b", swatch(job?.lane.colour ?? theme("series-rest")), userName(user ?? job?.bar.user));
  };
  const ofWait = ({ kind, ms, victim, blocker }) =>
    h(
      "a.headline",
      { href: href("request", { trace: victim.trace_id }) },
      h("span", who(blocker), " held up ", who(victim)),
      h(
        "small",
        `${functionName(victim.name)} waited ${duration(ms)} ${kind === "queue" ? "in the queue" : "on the GPU"} behind ${functionName(blocker.name)}`,
      ),
    );
  const ofIncident = ({ name, span_id, trace_id, attributes }) => {
    const culprit = attributes["gpu.oom.culprit_trace_id"];
    const isBetweenTwo = culprit !== trace_id && layout.byTrace.has(culprit) && layout.byTrace.has(trace_id);
    const asked = size(attributes["gpu.oom.requested_bytes"]);
    const notes = [
      incidents.length > 1 && `Latest of ${incidents.length} incidents`,
      asked && `${asked} refused`,
      words(attributes["gpu.oom.cause"]),
    ];
    return h(
      "a.headline.bad",
      { href: href("incident", { id: span_id }) },
      h(
        "span",
        isBetweenTwo
          ? [who({ trace_id: culprit }), " left no memory for ", who({ trace_id })]
          : h("b", heading(name)),
      ),
      h("small", notes.filter(Boolean).join(" · ") || attributes["gpuspan.incident.explanation"]),
    );
  };
  const found = [...incidents.slice(0, 1).map(ofIncident), ...worstWaits(waits).map(ofWait)].slice(
    0,
    HEADLINES,
  );
  return found.length
    ? found
    : h(
        "div.headline",
        h("span", "No request was seen to hold up another"),
        h("small", "The longest waits and the latest incident of this period appear here"),
      );
}

/** @param {Layout} layout */
export function laneLabels({ lanes, jobs, gpuTop }) {
  const label = (top, height, title, note) =>
    h("div.label", { style: { top: `${top}px`, height: `${height}px` } }, title, h("small", note));
  const ofLane = (lane) =>
    label(lane.top, lane.height, h("b", { title: lane.title }, swatch(lane.colour), lane.title), [
      counted(lane.jobs.length, "request"),
      gpuTime(lane.jobs),
    ]);
  const hasKernels = jobs.some((job) => job.bar.busy);
  return [
    lanes.map(ofLane),
    label(gpuTop, GPU_HEIGHT, h("b", "GPU"), hasKernels ? "whose kernels ran" : "no kernels recorded"),
  ];
}

function gpuTime(jobs) {
  const ms = jobs.reduce((sum, job) => sum + total(job.bar.busy), 0);
  return ms > 0 && ` · GPU ${jobs.some((job) => job.bar.is_sampled) ? "≈ " : ""}${duration(ms)}`;
}
