// One request: its timeline beside its answer.

import { Answer, answerView, describeReasoningEnd } from "./answer.js";
import { call, follow, poll } from "./api.js";
import { facts, h, show } from "./dom.js";
import { duration, moment, outcome, plural } from "./format.js";

const REFRESH_MS = 1500;
// A timeline is read from all of the request's events, which takes longer as its answer grows.
const REST_RATIO = 10;
const LEGAL_ID = /^[\w-]{1,128}$/;
// For each type of step: its title, and what more there is to say.
const STEPS = {
  received: () => ["Received", "The broker stored it."],
  accepted: (step) => ["Accepted", `A prompt of ${plural(step.prompt_tokens, "token")}${step.backend ? `, and a grammar on ${step.backend}` : ""}.`],
  started: () => ["Decode started"],
  reasoning: () => ["Reasoning began"],
  reasoning_end: (step) => ["Reasoning ended", `It ended ${describeReasoningEnd(step)}.`],
  content: () => ["The answer began"],
  tool_call: (step) => ["Tool call", step.name],
  takeover: (step) => [
    "Taken over",
    `Its worker ${step.cause === "death" ? "stopped responding" : "gave it back"}. Another went on after ${plural(step.after_tokens, "token")}.`,
  ],
  done: (_, { finish_reason: reason, usage }) => [`Ended with ${reason}`, `${plural(usage.completion_tokens, "token")} in all.`],
  error: (_, { error }) => [`Failed with ${error.code}`, error.message],
};

export function requestView(signal, id) {
  const answer = new Answer();
  const view = answerView(answer);
  const [state, about, note, stored] = [h("span"), h("div"), h("div", { role: "status" }), h("pre", { tabindex: 0 })];
  const timeline = h("ol.timeline", { "aria-label": "Timeline" });
  const cancel = h("button", { hidden: true, onclick: cancelIt }, "Cancel the request");
  const result = h("details", { hidden: true }, h("summary", "The stored result"), stored);
  const body = h(
    "div.request.live",
    { hidden: true },
    h("section.card.stack", h("h2", "Timeline"), timeline),
    h("section.card.stack", h("h2", "Answer"), view.element, result),
  );
  const complain = (error) => show(note, h("p.note.bad", error.message));

  async function cancelIt() {
    cancel.disabled = true;
    await call("POST", `requests/${id}/cancel`, { signal }).catch((error) => {
      complain(error);
      cancel.disabled = false;
    });
  }

  async function refresh() {
    let found;
    try {
      found = await call("GET", `requests/${id}`, { signal });
    } catch (error) {
      if (error.status === 404) {
        body.hidden = cancel.hidden = true;
        [state, about].forEach((each) => show(each));
      }
      if (body.hidden && !signal.aborted) show(note, h("p.card.empty", error.isPassing ? "The request shows here once the gateway answers." : error.message));
      return true;
    }
    if (body.hidden) {
      show(note);
      answer.reset();
      follow(id, answer, signal, view.update).then(() => found.result || refresh(), complain);
    }
    body.hidden = false;
    cancel.hidden = !(result.hidden = !found.result);
    show(state, outcome(found.result?.error?.code ?? found.result?.finish_reason ?? found.state));
    show(about, facts({ Received: moment(found.received_at), Model: found.result?.model }));
    show(timeline, found.timeline.filter((step) => STEPS[step.type]).map((step) => stepOf(step, found.result)));
    show(stored, JSON.stringify(found.result, null, 2));
    return !found.result;
  }

  show(note, h("p.card.empty", LEGAL_ID.test(id) ? "Loading…" : "This is no request's id."));
  if (LEGAL_ID.test(id)) poll(REFRESH_MS, signal, refresh, REST_RATIO);
  const heading = h("div.row.apart", h("div.row", h("h1", id), state), cancel);
  return h("div.stack", h("div.stack.tight", h("p.small", h("a", { href: "#/requests" }, "← Requests")), heading, about), note, body);
}

function stepOf(step, result) {
  const [title, detail] = STEPS[step.type](step, result);
  const text = h("div", h("p", title), detail && h("p.muted.small", detail));
  return h("li", { "data-type": step.type }, h("span.muted.small", duration(step.at_ms)), text);
}
