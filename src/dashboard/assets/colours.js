// The colours of style/theme.css, for canvases, and who has which.

export const SERIES_COLOURS = 10;
/** Users whose colour is remembered. */
const MAX_USERS = 1000;

const values = new Map();
const slots = new Map();
export const darkScheme = matchMedia("(prefers-color-scheme: dark)");
darkScheme.addEventListener("change", () => values.clear());

/** @param {string} name A variable of the theme. @returns {string} */
export function theme(name) {
  if (!values.has(name))
    values.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim());
  return values.get(name);
}

/** @param {number} place */
export const seriesColour = (place) => theme(`series-${place % SERIES_COLOURS}`);

/** @param {number} pixels @param {number} [weight] */
export const font = (pixels, weight = 400) => `${weight} ${pixels}px ${theme("sans")}`;

/**
 * A colour for each of the users who are shown together. Each keeps its own unless another of them has it.
 * @param {string[]} users
 */
export function userColours(users) {
  if (slots.size > MAX_USERS) slots.clear();
  const taken = new Set();
  const claim = (slot) => slot !== undefined && !taken.has(slot) && taken.add(slot);
  for (const user of users.filter((user) => !claim(slots.get(user)))) {
    let slot = slots.size % SERIES_COLOURS;
    while (taken.size < SERIES_COLOURS && !claim(slot)) slot = (slot + 1) % SERIES_COLOURS;
    slots.set(user, slot);
  }
  return new Map(users.map((user) => [user, seriesColour(slots.get(user))]));
}
