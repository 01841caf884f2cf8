// What is being shown, and what is missing from it.

import { get, watch } from "./api.js";
import { fill, h, prose } from "./dom.js";
import { count, counted, day } from "./format.js";
import { empty } from "./parts.js";

const LOSSES = {
  events: ["event", "in the sidecar"],
  probe_records: ["record", "in the probe"],
  spans: ["span", "in export"],
  history: ["row", "of history"],
};

/** The latest answer. @type {import("./types.js").Status} */
export let status;
let clockOffset = 0;
let shownNotices;

/** The time on the server, whose clock may differ from the browser's. */
export const now = () => Date.now() + clockOffset;

/** A pause for `watch`: a recording never changes. @param {number} ms */
export const whileLive = (ms) => (status.live ? ms : Infinity);

/** Resolves at the first answer. */
export function watchStatus() {
  return new Promise((resolve) => {
    watch({
      load: () => get("status"),
      show(answer) {
        status = answer;
        if (status.live?.now_unix_ns) clockOffset = status.live.now_unix_ns / 1e6 - Date.now();
        showSource();
        showNotices(notices());
        resolve();
      },
      fail(error) {
        fill(document.getElementById("source"), h("span.badge.bad", "Not connected"));
        showNotices([["No answer.", error.message]]);
      },
      pause: () => whileLive(1000),
    });
  });
}

export function noRequestsYet() {
  if (!status.live)
    return empty("This recording has no requests", "Record with `--record FILE` while the app is in use.");
  const remedy =
    "Use the app through gpuspan's `--listen` port, 6007 by default. Requests to the app's own port are not seen.";
  return empty("No requests yet", remedy);
}

function showSource() {
  const { devices, live, recording, extent } = status;
  const names = devices.map((device) => device.name ?? "GPU");
  const withNumber = (name) => {
    const number = names.filter((other) => other === name).length;
    return number > 1 ? `${number} × ${name}` : name;
  };
  const cards = [...new Set(names)].map(withNumber).join(", ");
  const details = live
    ? [live.has_readings && cards, live.open_jobs > 0 && `${count(live.open_jobs)} in flight`]
    : [cards, recording, extent && day(extent.since / 1e6)];
  const badge = live ? h("span.badge.good", "● Live") : h("span.badge.warn", "Recording");
  fill(document.getElementById("source"), h("span", details.filter(Boolean).join(" · ")), badge);
}

/** @returns {[title: string, remedy: string][]} */
function notices() {
  const { live, history_problem, devices } = status;
  const found = history_problem ? [["No history.", history_problem]] : [];
  if (!live) {
    return devices.length
      ? found
      : [
          ...found,
          [
            "No GPU.",
            "None was seen where this was recorded. `gpuspan replay` opens a recording from a real one.",
          ],
        ];
  }
  if (!live.has_readings) {
    found.push([
      "No GPU.",
      "NVIDIA's driver gives no readings. Check `nvidia-smi`, and start a container with `--gpus all`. `gpuspan replay` opens a recording from a real one.",
    ]);
  }
  if (!live.probes.length) {
    found.push([
      "No probe.",
      "Each request's kernels, memory and blockers need it. Start the app with `gpuspan run -- CMD`, or with `gpuspan exec` and the same `--data-dir`.",
    ]);
  } else if (live.has_readings && !live.probes.some((probe) => probe.tracing === "on")) {
    const isPaused = live.probes.some((probe) => probe.tracing === "paused");
    const remedy = isPaused
      ? "The app's own profiler has CUPTI. Recording goes on when it stops."
      : "They are recorded once the app uses CUDA, with CUPTI and `--timing auto` or `kernels`. `gpuspan doctor` checks that.";
    found.push(["No kernels.", remedy]);
  }
  const lost = Object.entries(live.losses).filter(([, number]) => number > 0);
  if (lost.length) {
    const list = lost
      .map(([kind, number]) => `${counted(number, LOSSES[kind][0])} ${LOSSES[kind][1]}`)
      .join(", ");
    found.push(["Lost so far:", `${list}. Figures may be too low, and gpuspan's log has more.`]);
  }
  return found;
}

function showNotices(list) {
  if (shownNotices === String(list)) return;
  shownNotices = String(list);
  fill(
    document.getElementById("notices"),
    list.map(([title, remedy]) => h("p.notice", h("strong", title), " ", prose(remedy))),
  );
}
