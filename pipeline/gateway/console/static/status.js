// The deployment's status, asked for once a second, and what the page has learned from it over time.

import { call, poll } from "./api.js";

export const HISTORY_MS = 180e3;
const RATE_WINDOW_MS = 5e3;
const GONE_SHOWN_MS = 60e3;

class Monitor extends EventTarget {
  /** The last status that came. It stays while the gateway is away. */
  status = null;
  /** Why the last call failed, or null. */
  error = null;
  /** For each status: `at`, `tokensPerS`, `firstTokenMs`, and `handled`, the requests that each stage finished. */
  history = [];
  /** By name: the workers that have lately left the status, each with the time. */
  gone = new Map();

  start() {
    poll(1e3, null, () => this.refresh());
  }

  /** Calls `listener` now, and after each refresh until the signal aborts. */
  watch(signal, listener) {
    this.addEventListener("change", listener, { signal });
    listener();
  }

  async refresh() {
    try {
      this.#record(await call("GET", "status", { timeoutMs: 6e3 }), Date.now());
      this.error = null;
    } catch (error) {
      this.error = error;
    }
    this.dispatchEvent(new Event("change"));
  }

  requestsPerS(stage) {
    const last = this.history.at(-1);
    const [first, ...rest] = this.history.filter((each) => last.at - each.at <= RATE_WINDOW_MS);
    const handled = rest.reduce((sum, each) => sum + (each.handled[stage] ?? 0), 0);
    return rest.length ? (1e3 * handled) / (last.at - first.at) : 0;
  }

  #record(status, at) {
    const before = new Map(this.status?.workers.map((each) => [each.worker, each]));
    const handled = {};
    for (const { worker, stage, handled: total = 0 } of status.workers) {
      handled[stage] = (handled[stage] ?? 0) + Math.max(total - (before.get(worker)?.handled ?? total), 0);
      before.delete(worker);
      this.gone.delete(worker);
    }
    for (const [name, worker] of before) this.gone.set(name, { ...worker, at });
    for (const [name, worker] of this.gone) if (at - worker.at > GONE_SHOWN_MS) this.gone.delete(name);

    const loads = status.workers.flatMap((each) => each.load ?? []);
    const waits = loads.flatMap((load) => load.first_token_ms ?? []).sort((a, b) => a - b);
    const tokensPerS = loads.reduce((sum, load) => sum + load.tokens_per_s, 0);
    this.history = this.history.filter((each) => at - each.at < HISTORY_MS);
    this.history.push({ at, handled, tokensPerS, firstTokenMs: waits[waits.length >> 1] });
    this.status = status;
  }
}

export const monitor = new Monitor();
