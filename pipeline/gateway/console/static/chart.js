// A short chart of one figure from the status's history.

import { h } from "./dom.js";
import { HISTORY_MS } from "./status.js";

// A longer pause between samples is an outage or a hidden tab, and is not drawn across.
const GAP_MS = 5e3;

/** With `dots`, each sample stands alone, for a figure that exists only while requests arrive. */
export function chart(title, history, key, format, { dots = false } = {}) {
  const samples = history.filter((each) => each[key] != null);
  const peak = Math.max(0, ...samples.map((each) => each[key]));
  const now = history.at(-1).at;
  const spanMs = Math.min(Math.max(Math.ceil((now - history[0].at) / 60e3), 1) * 60e3, HISTORY_MS);
  const strokes = samples.map((each, at) => {
    const point = `${(100 - (100 * (now - each.at)) / spanMs).toFixed(2)} ${(100 - (100 * each[key]) / (peak || 1)).toFixed(1)}`;
    return dots || !at || each.at - samples[at - 1].at > GAP_MS ? `M${point}h0` : `L${point}`;
  });
  const latest = samples.length ? format(samples.at(-1)[key]) : "no requests yet";
  const attributes = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${latest}` };
  return h(
    "figure.card.chart.stack.tight",
    h("figcaption.row.apart", h("h2", title), h(samples.length ? "strong" : "span.muted", latest)),
    h("svg", attributes, h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }), h(`path.${dots ? "dots" : ""}`, { d: strokes.join("") })),
    h("div.row.apart.muted.small", h("span", `Last ${spanMs / 60e3} min`), peak > 0 && h("span", `peak ${format(peak)}`)),
  );
}
