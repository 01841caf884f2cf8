// The timeline: loads the period that the zoom shows, and keeps its parts in step.

import { get, watch } from "../api.js";
import { fill, h } from "../dom.js";
import { count, counted, moment, startOf } from "../format.js";
import { empty } from "../parts.js";
import { rangeIn, remember } from "../route.js";
import { noRequestsYet, now, status, whileLive } from "../status.js";
import { Chart, MEASURES } from "./charts.js";
import { PRESETS, legend, toolbar } from "./controls.js";
import { listen } from "./gestures.js";
import { showDetails, targetAt } from "./hover.js";
import { drawLanes } from "./lanes.js";
import { RULER_HEIGHT, layOut } from "./layout.js";
import { headlines, laneLabels, worstWaits } from "./summary.js";
import { Zoom } from "./zoom.js";

/** A gesture loads nothing until it has rested this long. */
const SETTLE_MS = 120;
const FOLLOW_FRAME_MS = 100;
/** A job is neither open nor stored for a moment, and must not blink. */
const HANDOVER_MS = 3000;

/** @type {import("../types.js").View} */
export function timeline(root, query, signal) {
  const zoom = openingZoom(query);
  const controls = toolbar(zoom);
  const charts = MEASURES.map((measure) => new Chart(measure));
  const [summary, labels, note, blank] = [
    h("div.headlines"),
    h("div.labels"),
    h("p.notice", { hidden: true }),
    h("div.blank"),
  ];
  const canvas = h("canvas", { role: "img", ariaLabel: "Requests by user, and whose kernels ran" });
  const [crosshair, tooltip] = [h("div.crosshair", { hidden: true }), h("div.tooltip", { hidden: true })];
  const surface = h("div.surface", { tabIndex: 0 }, crosshair, tooltip);
  const plot = h(
    "div.plot",
    h("div.lanes", labels, canvas),
    charts.map((chart) => chart.element),
    surface,
    blank,
  );
  fill(root, controls.element, summary, note, h("section.card.flush", plot, legend()));

  /** @type {import("../types.js").Timeline} */
  let data = { bars: [], is_cut: false, waits: [], gauges: [], incidents: [] };
  let layout = layOut([]);
  let scene, pointer, frame, settling, shownHeadlines;
  const openJobs = new Map();

  function draw() {
    frame = undefined;
    if (signal.aborted) return;
    const began = performance.now();
    scene = {
      layout,
      incidents: data.incidents,
      isCut: data.is_cut,
      range: zoom.range,
      width: surface.clientWidth,
    };
    const target = pointer ? targetAt(scene, pointer) : {};
    scene.focus = target.job?.bar.trace_id ?? query.get("focus");
    const own = data.waits.filter(({ victim, blocker }) =>
      [victim.trace_id, blocker.trace_id].includes(scene.focus),
    );
    scene.waits = own.length ? own : worstWaits(data.waits);
    drawLanes(canvas, scene);
    for (const chart of charts) chart.draw(scene);
    controls.update();
    crosshair.hidden = tooltip.hidden = !pointer;
    surface.style.cursor = target.link ? "pointer" : pointer?.y < RULER_HEIGHT ? "grab" : "";
    if (pointer) {
      crosshair.style.left = `${pointer.x}px`;
      showDetails(tooltip, scene, pointer, target, data);
    }
    // For the browser's profiler. Only the latest is kept.
    performance.clearMeasures("redraw");
    performance.measure("redraw", { start: began });
  }
  const redraw = () => (frame ??= requestAnimationFrame(draw));

  async function load() {
    const { since, until } = zoom.range;
    const [stored, live] = await Promise.all([
      get("timeline", { since: Math.floor(since), until: Math.ceil(until) }),
      status.live && get("live"),
    ]);
    const inView = (bar) => startOf(bar) < until && startOf(bar) + bar.duration_ms > since;
    const bars = [...stored.bars, ...notYetStored(openJobs, live?.jobs ?? [], stored.bars).filter(inView)];
    return {
      ...stored,
      bars: bars.sort((a, b) => a.start_unix_ns - b.start_unix_ns),
      unlisted: live ? live.open_jobs - live.jobs.length : 0,
    };
  }

  function show(answer) {
    data = answer;
    layout = layOut(data.bars);
    fill(labels, laneLabels(layout));
    const news = JSON.stringify([
      data.waits,
      data.incidents,
      layout.lanes.map((lane) => [lane.title, lane.colour]),
    ]);
    if (news !== shownHeadlines) fill(summary, headlines(layout, data));
    shownHeadlines = news;
    fill(blank, !data.bars.length && nothingInView());
    showNote(caveats(data));
    for (const chart of charts) {
      chart.element.hidden = !status.devices.length;
      chart.setData(data.gauges);
    }
    redraw();
  }

  function showNote(text) {
    fill(note, text).hidden = !text;
  }

  const pause = () => whileLive(Math.min(Math.max(500, zoom.span / 300), 30e3));
  const reload = watch({ load, show, fail: (error) => showNote(error.message), pause, signal });
  zoom.onChange = () => {
    redraw();
    clearTimeout(settling);
    settling = setTimeout(() => {
      if (signal.aborted) return;
      const { since, until } = zoom.range;
      const period = zoom.isFollowing
        ? { last: Math.round(zoom.span) }
        : { since: Math.floor(since), until: Math.ceil(until) };
      remember("timeline", { ...period, focus: query.get("focus") });
      reload();
    }, SETTLE_MS);
  };
  listen(surface, zoom, {
    hover(point) {
      pointer = point;
      redraw();
    },
    click(point) {
      const link = scene && targetAt(scene, point).link;
      if (link) location.hash = link;
    },
  });

  const resizing = new ResizeObserver(redraw);
  resizing.observe(surface);
  const hasMovedAPixel = () => (zoom.range.until - scene?.range.until) * scene?.width >= zoom.span;
  const following = setInterval(() => hasMovedAPixel() && redraw(), FOLLOW_FRAME_MS);
  signal.addEventListener("abort", () => {
    resizing.disconnect();
    clearInterval(following);
    for (const chart of charts) chart.destroy();
  });
}

/** What the address asks for, or else the part that has the latest requests. */
function openingZoom(query) {
  const zoom = new Zoom();
  const { live, latest, extent } = status;
  const reachesLatest = (span) => latest && span <= 3600e3 && now() - span < latest.since / 1e6;
  if (rangeIn(query)) zoom.show(rangeIn(query));
  else if (query.get("last") > 0 && query.get("last") < 1e12) zoom.showLast(Number(query.get("last")));
  else if (!live && extent) zoom.fit(latest ?? extent);
  else zoom.showLast([...PRESETS.values()].find(reachesLatest) ?? 60e3);
  return zoom;
}

/** The open jobs, and those that have just left them. `seen` keeps them between calls. */
function notYetStored(seen, open, stored) {
  for (const bar of open) seen.set(bar.trace_id, { bar, at: Date.now() });
  for (const bar of stored) {
    const earlier = seen.get(bar.trace_id)?.bar;
    if (earlier && startOf(earlier) < startOf(bar) + bar.duration_ms) seen.delete(bar.trace_id);
  }
  for (const [trace, { at }] of seen) if (Date.now() - at > HANDOVER_MS) seen.delete(trace);
  return [...seen.values()].map(({ bar }) => bar);
}

function caveats({ bars, is_cut, unlisted }) {
  const sampled = bars.filter((bar) => bar.is_sampled).length;
  const notes = [
    is_cut &&
      `This period has more requests than are drawn. These are the latest ${count(bars.length)}, from ${moment(startOf(bars[0]))}. Zoom in to see the others.`,
    unlisted > 0 && `${count(unlisted)} more are in flight, and are drawn when they end.`,
    sampled > 0 && `Kernels and blocking are forecasts for ${counted(sampled, "sampled request")}.`,
  ];
  return notes.filter(Boolean).join(" ");
}

function nothingInView() {
  return status.latest
    ? empty("No requests in this period", "Zoom out, or choose “Latest requests” above.")
    : noRequestsYet();
}
