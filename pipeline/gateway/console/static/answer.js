// Gathers a request's events into an answer, and shows one.

import { facts, h, show, switcher } from "./dom.js";
import { fieldsOf } from "./fields.js";
import { count, duration, outcome, plural } from "./format.js";

const CAUSES = { marker: "the model closed it", budget: "its budget ran out", implicit: "the answer began" };

export class Answer {
  constructor(saved) {
    this.reset();
    Object.assign(this, saved);
  }

  reset() {
    Object.assign(this, { seq: -1, reasoning: "", reasoningEnd: null, content: "", calls: [], ending: null });
  }

  take(event) {
    this.seq = event.seq;
    if (event.type === "reasoning") this.reasoning += event.text;
    else if (event.type === "content") this.content += event.text;
    else if (event.type === "reasoning_end") this.reasoningEnd = event;
    else if (event.type === "done" || event.type === "error") this.ending = event;
    else if (event.type === "tool_call") {
      this.calls[event.index] ??= { id: event.call_id, name: event.name, arguments: "" };
      this.calls[event.index].arguments += event.arguments;
    }
  }
}

export function describeReasoningEnd({ reasoning_tokens: tokens, cause }) {
  return `after ${plural(tokens, "token")}: ${CAUSES[cause] ?? cause}`;
}

/** Returns the `element`, and `update`, which is to be called when the answer has changed. */
export function answerView(answer) {
  const thought = h("div.text");
  const thoughtEnd = h("p.end");
  const reasoning = h("details.reasoning", { open: true }, h("summary", "Reasoning"), thought, thoughtEnd);
  const content = h("div.text.content");
  const [modes, fields, calls] = [h("div.row"), h("div"), h("div.stack.tight")];
  const ending = h("div.stack.tight", { role: "status" });
  [modes, fields].forEach((each) => (each.hidden = true));

  function update() {
    reasoning.hidden = !answer.reasoning && !answer.reasoningEnd;
    extend(thought, answer.reasoning.trimStart());
    show(thoughtEnd, answer.reasoningEnd && `Reasoning ended ${describeReasoningEnd(answer.reasoningEnd)}.`);
    extend(content, answer.content.trimStart());
    calls.hidden = !answer.calls.length;
    show(calls, answer.calls.map((call) => h("pre", { tabindex: 0 }, `${call.name}(${call.arguments})`)));
    show(ending, answer.ending ? describeEnding(answer.ending) : h("div", outcome(answer.seq > 0 ? "running" : "waiting")));
    const table = modes.hidden && answer.ending?.type === "done" && fieldsOf(answer.content, answer.ending);
    if (!table) return;
    modes.hidden = false;
    content.classList.add("mono");
    show(fields, table);
    show(modes, switcher(["Fields", "JSON"], (mode) => (content.hidden = !(fields.hidden = mode === "JSON"))));
  }

  update();
  return { element: h("div.stack.tight.answer", reasoning, modes, fields, content, calls, ending), update };
}

/** Adds only what is new, so that a selection in the text survives the next token. */
function extend(element, text) {
  const node = element.firstChild;
  if (node && text.length >= node.length) node.appendData(text.slice(node.length));
  else show(element, text);
}

function describeEnding({ type, code, stage, message, finish_reason: reason, usage, timings }) {
  if (type === "error") return [h("p.note.bad", message), h("div.row", outcome(code), facts({ Stage: stage }))];
  const writingMs = timings?.first_token_ms == null ? 0 : timings.total_ms - timings.first_token_ms;
  const about = {
    Queued: duration(timings?.queued_ms),
    "First token": duration(timings?.first_token_ms),
    Total: duration(timings?.total_ms),
    Prompt: `${plural(usage.prompt_tokens, "token")}, ${count(usage.cached_tokens)} cached`,
    Output: plural(usage.completion_tokens, "token"),
    Speed: writingMs > 200 ? `${count((1e3 * usage.completion_tokens) / writingMs)}/s` : null,
  };
  return h("div.row", outcome(reason), facts(about));
}
