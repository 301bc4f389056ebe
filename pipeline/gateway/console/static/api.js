// Calls the gateway's routes. The key goes in a header alone, and is kept for this tab alone.

const TIMEOUT_MS = 10e3;
// The gateway sends a comment every 5 s on a quiet stream.
const SILENCE_MS = 15e3;
const RETRY_MS = 1e3;
const LONGEST_REST_MS = 30e3;

export class ApiError extends Error {
  /** A `status` of 0 means that the gateway did not answer. */
  constructor(status, { message = "The gateway does not answer.", code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }

  get isPassing() {
    return this.status === 0 || this.status >= 500;
  }
}

export const hasKey = () => sessionStorage.getItem("key") !== null;

export const chosenModel = () => new URLSearchParams(location.search).get("model");

/** Resolves early if the signal aborts. */
export function sleep(ms, signal) {
  const either = AbortSignal.any([signal, AbortSignal.timeout(ms)].filter(Boolean));
  return new Promise((resolve) => (either.aborted ? resolve() : either.addEventListener("abort", resolve)));
}

/**
 * Runs `work` again and again until it returns false or the signal aborts, and not while the tab is hidden.
 * It rests at least `restRatio` times as long as the work took, so that an open tab cannot keep the gateway busy.
 */
export async function poll(intervalMs, signal, work, restRatio = 0) {
  for (let isFirst = true; !signal?.aborted; isFirst = false) {
    const began = Date.now();
    if ((isFirst || !document.hidden) && (await work()) === false) return;
    await sleep(Math.max(intervalMs, Math.min(restRatio * (Date.now() - began), LONGEST_REST_MS)), signal);
  }
}

export async function call(method, path, { query, body, signal, timeoutMs = TIMEOUT_MS } = {}) {
  const either = AbortSignal.any([signal, AbortSignal.timeout(timeoutMs)].filter(Boolean));
  const response = await open(method, path, query, body, either);
  return response.json().catch(unanswered);
}

/** Repeats a call through an outage. It is for calls that do no harm when they arrive twice. */
export async function callUntilAnswered(method, path, options) {
  for (;;) {
    try {
      return await call(method, path, options);
    } catch (error) {
      if (!error.isPassing || options.signal?.aborted) throw error;
    }
    await sleep(RETRY_MS, options.signal);
  }
}

/** Gives `answer` a request's events up to the last, once each and across outages. Calls `changed` after each batch. */
export async function follow(id, answer, signal, changed) {
  while (!answer.ending && !signal.aborted) {
    try {
      await readEvents(id, answer, signal, changed);
    } catch (error) {
      // From the start, the gateway rebuilds events that are gone from the result.
      if (error.code === "events_expired" && answer.seq >= 0) answer.reset();
      else if (!error.isPassing) throw error;
    }
    if (!answer.ending) await sleep(RETRY_MS, signal);
  }
}

async function readEvents(id, answer, signal, changed) {
  const silent = new AbortController();
  let timer = setTimeout(() => silent.abort(), SILENCE_MS);
  try {
    const either = AbortSignal.any([signal, silent.signal]);
    const response = await open("GET", `requests/${id}/events`, { after: answer.seq }, undefined, either);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read().catch(unanswered)).done; ) {
      clearTimeout(timer);
      timer = setTimeout(() => silent.abort(), SILENCE_MS);
      const blocks = (rest + chunk.value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks.filter((each) => !each.startsWith(":"))) {
        const data = JSON.parse(block.slice(block.indexOf("\ndata: ") + "\ndata: ".length));
        if (block.startsWith("event: failure")) throw new ApiError(data.error.retryable ? 503 : 410, data.error);
        answer.take(data);
      }
      changed();
    }
  } finally {
    clearTimeout(timer);
  }
}

async function open(method, path, query, body, signal) {
  const given = Object.entries({ ...query, model: chosenModel() }).filter(([, value]) => value != null && value !== "");
  const url = `v1/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
  const headers = hasKey() ? { authorization: `Bearer ${sessionStorage.getItem("key")}` } : {};
  const response = await fetch(url, { method, headers, body: JSON.stringify(body), signal }).catch(unanswered);
  if (response.ok) return response;
  throw new ApiError(response.status, (await response.json().catch(() => ({}))).error);
}

function unanswered() {
  throw new ApiError(0);
}
