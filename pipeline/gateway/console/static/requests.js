// The Requests view: the open and the ended requests, each a list with pages of its own.

import { call, poll, sleep } from "./api.js";
import { h, labelled, options, show, table } from "./dom.js";
import { count, duration, moment, outcome } from "./format.js";

const PAGE = 25;
const REFRESH_MS = 1500;
const REST_RATIO = 10;
const TYPING_PAUSE_MS = 250;
const OUTCOMES = {
  "": "All",
  open: "Running or waiting",
  stop: "stop",
  tool_calls: "tool_calls",
  length: "length",
  cancelled: "cancelled",
  error: "Any error",
  ...Object.fromEntries(
    ["invalid_request", "context_length", "too_large", "grammar_invalid", "grammar_too_complex", "schema_violation", "overloaded", "timeout", "internal"].map(
      (code) => [code, `Error: ${code}`],
    ),
  ),
};
const LISTS = {
  open: { title: "Running and waiting", none: "Nothing is running or waiting.", back: "Earlier", on: "Later" },
  ended: { title: "Ended", none: "No request has ended yet. Send one from Try, or over HTTP or NATS.", back: "Newer", on: "Older" },
};

export function requestsView(signal, query) {
  const id = h("input.mono", { type: "search", placeholder: "An id, or how it begins", spellcheck: "false", oninput: filter });
  const chosen = h("select", { oninput: filter }, options(OUTCOMES));
  const lists = h("div.stack");
  let listing = new AbortController();
  id.value = query.get("id") ?? "";
  chosen.value = Object.hasOwn(OUTCOMES, query.get("outcome")) ? query.get("outcome") : "";

  async function filter(event) {
    listing.abort();
    listing = new AbortController();
    const cancelled = AbortSignal.any([signal, listing.signal]);
    if (event?.target === id) await sleep(TYPING_PAUSE_MS, cancelled);
    if (cancelled.aborted) return;
    const filters = { id: id.value.trim(), outcome: chosen.value };
    const given = new URLSearchParams(Object.entries(filters).filter(([, value]) => value));
    if (event) history.replaceState(null, "", `#/requests${given.size ? "?" : ""}${given}`);
    const states = { "": ["open", "ended"], open: ["open"] }[chosen.value] ?? ["ended"];
    lists.replaceChildren(...states.map((state) => listOf(state, filters, cancelled)));
  }

  filter();
  return h("div.stack", h("search.filters", labelled("Id", id), labelled("Outcome", chosen)), lists);
}

function listOf(state, filters, signal) {
  const { title, none, back, on } = LISTS[state];
  const [body, note] = [h("div.live"), h("div", { role: "status" })];
  const previous = h("button.small", { onclick: () => turn(() => cursors.pop()) }, back);
  const following = h("button.small", { onclick: () => turn(() => cursors.push(page.next)) }, on);
  const pager = h("div.row", { hidden: true }, previous, following);
  const cursors = [];
  let page;
  let isStale = false;
  let reading = new AbortController();

  /** A search may come back short, so this asks again until the page is full or nothing is left. */
  async function read(since, cancelled, progress) {
    const found = { rows: new Map(), next: cursors.at(-1) };
    do {
      const query = { ...filters, state, since, cursor: found.next, limit: PAGE - found.rows.size };
      const answer = await call("GET", "requests", { query, signal: cancelled });
      for (const row of answer.data) found.rows.set(`${row.id} ${row.finished_at}`, row);
      found.next = answer.next;
      found.newest ??= answer.newest;
      if (found.next && found.rows.size < PAGE) progress?.([...found.rows.values()]);
    } while (found.next && found.rows.size < PAGE);
    return { ...found, rows: [...found.rows.values()] };
  }

  /** Ended requests do not change, so a refresh reads only those that have ended since. */
  async function refreshed(cancelled) {
    if (!page || isStale) return read(null, cancelled, (rows) => draw(rows, "Searching…"));
    if (state === "open") return read(null, cancelled);
    if (cursors.length) return page;
    const { rows: added, next, newest } = await read(page.newest, cancelled);
    if (newest < page.newest) return read(null, cancelled); // The broker has started again with empty streams.
    const rows = [...added, ...page.rows.filter((row) => !added.some((each) => each.cursor === row.cursor))];
    return { rows: rows.slice(0, PAGE), newest, next: next ?? (rows.length > PAGE ? rows[PAGE - 1].cursor : page.next) };
  }

  function draw(rows, remark) {
    const headings = ["Id", "Outcome", "Received", "Took", "Tokens", "Answer"].slice(0, state === "open" ? 3 : 6);
    show(body, rows.length > 0 && table(`requests.${state}`, headings, rows.map(cellsOf)));
    show(note, remark && h("p.empty", remark));
  }

  function turn(move) {
    move();
    page = null;
    previous.disabled = following.disabled = true;
    const pressed = pager.contains(document.activeElement) ? document.activeElement : null;
    reading.abort();
    reading = new AbortController();
    const cancelled = AbortSignal.any([signal, reading.signal]);
    poll(REFRESH_MS, cancelled, async () => {
      try {
        const isFirst = !page;
        page = await refreshed(cancelled);
        isStale = false;
        const isFiltered = filters.id || (filters.outcome && state === "ended");
        draw(page.rows, !page.rows.length && (cursors.length ? "There are no more." : isFiltered ? "No request matches." : none));
        [previous.disabled, following.disabled] = [!cursors.length, !page.next];
        pager.hidden = previous.disabled && following.disabled;
        if (isFirst && pressed) (pressed.disabled ? pager.querySelector(":enabled") : pressed)?.focus();
      } catch (error) {
        isStale = true;
        if (!cancelled.aborted && !page) draw([], error.isPassing ? "The requests show here once the gateway answers." : error.message);
      }
    }, REST_RATIO);
  }

  draw([], "Loading…");
  turn(() => {});
  return h("section.card.stack.tight", { "aria-label": title }, h("div.row.apart", h("h2", title), pager), body, note);
}

function cellsOf(row) {
  const link = h("a.mono", { href: `#/requests/${row.id}` }, row.id);
  if (row.state !== "ended") return [link, outcome(row.state), moment(row.received_at)];
  const took = duration(new Date(row.finished_at) - new Date(row.received_at));
  const preview = h("bdi.muted", row.preview);
  return [link, outcome(row.code ?? row.finish_reason), moment(row.received_at), took, count(row.usage.completion_tokens), preview];
}
