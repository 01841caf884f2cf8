// The view and its settings live after the `#`, so links, Back and a path prefix all work.

/** @typedef {Record<string, string | number | boolean | null | undefined>} Parameters */

/** Leaves out what is unset. @param {Parameters} parameters */
export function queryString(parameters) {
  const set = Object.entries(parameters).filter(
    ([, value]) => value != null && value !== "" && value !== false,
  );
  return set.length ? `?${set.map(([key, value]) => `${key}=${encodeURIComponent(value)}`).join("&")}` : "";
}

/** @param {string} view @param {Parameters} [parameters] */
export function href(view, parameters = {}) {
  return `#/${view}${queryString(parameters)}`;
}

export function currentRoute() {
  const [, view, query] = location.hash.match(/^#\/([a-z]+)\??(.*)$/) ?? [];
  return { view, query: new URLSearchParams(query) };
}

/** Notes a view's settings without leaving it. @param {string} view @param {Parameters} parameters */
export function remember(view, parameters) {
  const target = href(view, parameters);
  if (target !== location.hash && (currentRoute().view ?? view) === view)
    history.replaceState(null, "", target);
}

/** The timeline around a job or an incident. @param {number} start @param {number} length @param {string} [focus] A trace. */
export function timelineAround(start, length, focus) {
  const margin = Math.max(length / 4, 50);
  return href("timeline", {
    since: Math.floor(start - margin),
    until: Math.ceil(start + length + margin),
    focus,
  });
}

/** @param {URLSearchParams} query @returns {?import("./types.js").Range} */
export function rangeIn(query) {
  const [since, until] = [Number(query.get("since")), Number(query.get("until"))];
  return since > 0 && until > since && until < 9e12 ? { since, until } : null;
}
