// The Pipeline view: health, the stages in order, two charts, and storage.

import { chart } from "./chart.js";
import { badge, facts, h, show } from "./dom.js";
import { bytes, count, duration, plural } from "./format.js";
import { monitor } from "./status.js";

const STAGES = {
  gateway: "HTTP calls and batches",
  admission: "Checks, renders prompts",
  compile: "Compiles grammars",
  decode: "Runs the model",
  detokenize: "Writes and checks text",
};
const WORKERS_SHOWN = 8;
// From this share of a stream on, requests are refused.
const FULL = 0.8;
const FORECAST_SHOWN_S = 7 * 86400;

export function pipelineView(signal) {
  const health = h("div.stack.tight", { role: "status" });
  const stages = h("ol.stages.live", { "aria-label": "Stages" });
  const [charts, storage] = [h("div.charts.live"), h("div.live")];
  monitor.watch(signal, () => {
    const { status, error, history } = monitor;
    if (!status) return show(health, h("p.card.empty", error ? "The pipeline shows here once the gateway answers." : "Loading…"));
    show(health, error ? h("p.note.muted", "This is the last status that came.") : healthOf(status));
    show(stages, Object.keys(STAGES).map((name) => stageOf(name, status)));
    show(
      charts,
      chart("Tokens a second", history, "tokensPerS", count),
      chart("Time to first token", history, "firstTokenMs", duration, { dots: true }),
    );
    const streams = Object.entries(status.storage).map(streamOf);
    const body = streams.length ? h("ul.storage", streams) : h("p.muted", "The broker does not say.");
    show(storage, h("section.card.stack", h("h2", "Storage"), body));
  });
  return h("div.stack", health, stages, charts, storage);
}

function healthOf({ healthy, alarms }) {
  const notes = alarms.map(({ blocking, message }) =>
    h(`p.note.${blocking ? "bad" : "warn"}`, blocking && h("strong", "New requests are not served. "), message),
  );
  return [healthy && h("p.note.good", "New requests are served."), notes];
}

function stageOf(name, status) {
  const workers = status.workers.filter((each) => each.stage === name).sort((a, b) => Boolean(b.alarms) - Boolean(a.alarms));
  const gone = [...monitor.gone.values()].filter((each) => each.stage === name).slice(-WORKERS_SHOWN);
  const held = workers.reduce((sum, each) => sum + each.requests, 0);
  const figures = {
    waiting: count(Math.max((status.queues[name] ?? 0) - held, 0)),
    running: count(held),
    "done/s": count(monitor.requestsPerS(name)),
  };
  return h(
    `li.card.stage.stack.tight.${workers.length ? "" : "missing"}`,
    { "data-stage": name },
    h("div.row.apart", h("h2", name), workers.length ? badge(plural(workers.length, "worker")) : badge("no worker", "bad")),
    h("p.muted.small", STAGES[name]),
    facts(figures, "figures"),
    h(
      "ul.workers",
      gone.map((each) => h("li.row.apart", h("s.mono.muted", each.worker), badge("gone", "bad"))),
      workers.slice(0, WORKERS_SHOWN).map(workerOf),
      workers.length > WORKERS_SHOWN && h("li.muted", `and ${workers.length - WORKERS_SHOWN} more`),
    ),
  );
}

function workerOf({ worker, host, rank, requests, load, alarms = [] }) {
  const about = [
    host,
    rank != null && `rank ${rank}`,
    `holds ${count(requests)}`,
    load && `${count(load.tokens_per_s)} tokens/s`,
    load && `KV ${Math.round((100 * load.kv_pages_used) / (load.kv_pages_total || 1))}%`,
  ];
  const marks = alarms.map((each) => badge(each.name.replaceAll("_", " "), "warn"));
  return h("li", h("div.row.apart", h("span.mono", worker), marks), h("div.muted", about.filter(Boolean).join(" · ")));
}

function streamOf([name, { bytes: used, max_bytes: limit, fills_in_s: fillsInS }]) {
  const share = limit > 0 ? used / limit : 0;
  const level = h("div");
  level.style.width = `${(100 * share).toFixed(1)}%`;
  return h(
    "li",
    h("div.row.apart", h("span", name), h("span.muted", limit > 0 ? `${bytes(used)} of ${bytes(limit)}` : bytes(used))),
    h(`div.bar.${share >= FULL ? "full" : ""}`, level),
    fillsInS < FORECAST_SHOWN_S && h("div.muted", `full in ${duration(1e3 * fillsInS)}`),
  );
}
