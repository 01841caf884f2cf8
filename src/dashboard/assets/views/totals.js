// The sums by function and by user.

import { h } from "../dom.js";
import { cost, count, duration, energy, functionName, userName } from "../format.js";
import { card, meter, table } from "../parts.js";

/**
 * @param {{functions: object[], users: object[], limit: number}} totals
 * @param {(filter: "name" | "user", key: string) => void} onPick
 */
export function totalsCards({ functions, users, limit }, onPick) {
  const totalsCard = (title, rows, filter, nameOf) => {
    const most = Math.max(...rows.map((row) => row.gpu_ms ?? 0));
    const pick = (row) =>
      h("button.link", { onclick: () => onPick(filter, row.key), title: "List only these" }, nameOf(row.key));
    const failed = (row) => row.failures > 0 && h("span.failed", `${count(row.failures)} failed of `);
    const mark = (row) =>
      row.rough_gpu_ms > 0 &&
      h("span", { title: `${duration(row.rough_gpu_ms)} of it is forecasts, estimates or upper bounds` }, "≈ ");
    const columns = [
      { title, kind: "name", cell: pick },
      { title: "Requests", cell: (row) => [failed(row), count(row.requests)] },
      {
        title: "GPU time",
        cell: (row) => (row.gpu_ms == null ? null : [mark(row), duration(row.gpu_ms), meter(row.gpu_ms / most)]),
      },
      { title: "Energy", cell: (row) => energy(row.energy_j) },
      rows.some((row) => row.cost != null) && { title: "Cost", cell: (row) => cost(row.cost) },
      rows.some((row) => row.queue_ms != null) && { title: "Queued", cell: (row) => duration(row.queue_ms) },
      { title: "Blocked", cell: (row) => duration(row.wait_ms) },
      { title: "Blocked others", cell: (row) => duration(row.wait_caused_ms) },
    ];
    const scope = rows.length === limit ? `: the ${limit} with most GPU time` : "";
    return card(`Totals by ${title.toLowerCase()}${scope}`, table(columns.filter(Boolean), rows));
  };
  if (!functions.length) return [];
  const isUnpriced =
    functions.some((row) => row.gpu_ms != null) && functions.every((row) => row.cost == null);
  return [
    totalsCard("Function", functions, "name", functionName),
    totalsCard("User", users, "user", userName),
    h(
      "p.hint.wide",
      "Totals cover the whole period, whatever the filters below.",
      isUnpriced && [" For costs, run with ", h("code", "--price-per-hour"), "."],
    ),
  ];
}
