// The Try view: a conversation beside its settings.

import { answerView } from "./answer.js";
import { call, sleep } from "./api.js";
import { Conversation } from "./conversation.js";
import { h, labelled, show } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { DEFAULTS, bodyOf, isAboutEditor, settingsForm } from "./settings.js";
import { snippetsOf } from "./snippets.js";
import { monitor } from "./status.js";

const TYPING_PAUSE_MS = 400;
const RECHECK_MS = 2e3;
const CHECK_TIMEOUT_MS = 90e3;

export function tryView(signal) {
  const conversation = new Conversation();
  const form = settingsForm(conversation.settings, (name) => {
    conversation.save();
    if (name === undefined || name === "kind") checkEditor();
  });
  const [examples, turns, results] = [h("div.row.examples"), h("div.stack"), h("div.stack.tight")];
  const refusal = h("p.note.bad", { role: "alert" });
  const draft = h("textarea", { rows: 3, "aria-label": "Message", placeholder: "Enter sends, and Shift+Enter starts a line." });
  const send = h("button.primary", "Send");
  const stop = h("button", { type: "button", onclick: () => conversation.stop(conversation.running, signal) }, "Stop");
  const clear = h("button.quiet", { type: "button", onclick: () => restart({}) }, "New conversation");
  const composer = h("form.stack.tight", { onsubmit: submit }, results, draft, refusal, h("div.row.apart", h("div.row", send, stop), clear));
  let checking = new AbortController();
  let reading = new AbortController();
  let isSending = false;

  /** Returns the body and its rendered prompt. Throws what the gateway would refuse it with. */
  async function check(messages, cancelled) {
    const body = bodyOf(conversation.settings, messages);
    const answer = await call("POST", "check", { body, signal: cancelled, timeoutMs: CHECK_TIMEOUT_MS });
    if (!answer.ok) throw answer.error;
    return { body, ...answer };
  }

  async function checkEditor() {
    checking.abort();
    checking = new AbortController();
    const cancelled = AbortSignal.any([signal, checking.signal]);
    form.judge();
    await sleep(TYPING_PAUSE_MS, cancelled);
    if (cancelled.aborted || !conversation.settings[conversation.settings.kind]) return;
    try {
      const { checked_at_end: late = [] } = await check([{ role: "user", content: "Hello" }], cancelled);
      form.judge(late.length ? `Valid. Checked on the finished answer: ${late.join(", ")}` : "Valid.", "good");
    } catch (error) {
      if (!cancelled.aborted) form.judge(error.message, isAboutEditor(error) ? "bad" : "warn");
      await sleep(RECHECK_MS, cancelled);
      if (!cancelled.aborted && (error.isPassing || error.retryable)) checkEditor();
    }
  }

  async function submit(event) {
    event.preventDefault();
    const asked = conversation.openCalls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }));
    if (!asked.length && draft.value.trim()) asked.push({ role: "user", content: draft.value });
    if (!asked.length || isSending || conversation.running) return;
    isSending = true;
    show(refusal);
    show(send, "Checking…");
    const cancelled = AbortSignal.any([signal, reading.signal]);
    try {
      const { body, prompt } = await check([...conversation.history, ...asked], cancelled);
      conversation.add(asked, body, prompt);
      render();
      composer.scrollIntoView({ block: "nearest" });
    } catch (error) {
      if (isAboutEditor(error)) {
        checking.abort();
        form.judge(error.message, "bad");
        form.editor.focus();
      }
      if (!cancelled.aborted) show(refusal, `Nothing was sent. ${isAboutEditor(error) ? "See the note under the editor." : error.message}`);
    }
    isSending = false;
    show(send, "Send");
  }

  function restart({ name, needs, draft: text = "", ...settings }) {
    if (conversation.running) conversation.stop(conversation.running, signal);
    if (name) Object.assign(conversation.settings, DEFAULTS, settings);
    Object.assign(conversation, { turns: [], draft: text });
    conversation.save();
    show(refusal);
    form.fill();
    checkEditor();
    render();
    draft.focus();
  }

  function render() {
    reading.abort();
    reading = new AbortController();
    const empty = h("p.empty", "Write a message, or load an example. It goes through the pipeline like any other request.");
    turns.replaceChildren(...(conversation.turns.length ? conversation.turns.map(turnView) : [empty]));
    draft.value = conversation.draft;
    showComposer();
  }

  function turnView(turn) {
    const view = answerView(turn.answer);
    const changed = () => {
      const isFollowed = Math.abs(composer.getBoundingClientRect().bottom - innerHeight) < 60;
      view.update();
      if (turn.answer.ending) showComposer();
      if (isFollowed) composer.scrollIntoView({ block: "nearest" });
    };
    if (!turn.answer.ending) conversation.run(turn, AbortSignal.any([signal, reading.signal]), changed);
    const copying = turn.body && h("details", h("summary", "Copy the request"));
    copying?.addEventListener("toggle", () => copying.append(snippetsOf(turn.body)), { once: true });
    return h(
      "article.turn.stack.tight",
      turn.asked.map(({ role, content }) => h(`div.text.asked.${role === "tool" ? "mono" : ""}`, content)),
      view.element,
      turn.prompt && h("details", h("summary", "Rendered prompt"), h("pre", { tabindex: 0 }, turn.prompt)),
      copying,
      h("p.small", h("a", { href: `#/requests/${turn.id}` }, "Timeline")),
    );
  }

  function resultInput(toolCall) {
    const oninput = (event) => {
      toolCall.result = event.target.value;
      conversation.save();
    };
    return h("textarea.mono", { rows: 2, required: true, oninput }, toolCall.result);
  }

  function showComposer() {
    const [calls, hadFocus] = [conversation.openCalls, composer.contains(document.activeElement)];
    show(results, calls.map(({ name }, at) => labelled(`What ${name} returns`, resultInput(calls[at]))));
    draft.hidden = !(results.hidden = !calls.length);
    stop.hidden = !(send.hidden = Boolean(conversation.running));
    clear.hidden = !conversation.turns.length;
    if (hadFocus) (results.querySelector("textarea") ?? draft).focus({ preventScroll: true });
  }

  draft.oninput = () => {
    conversation.draft = draft.value;
    conversation.save();
  };
  composer.onkeydown = (event) => {
    if (event.key === "Enter" && event.target.type === "textarea" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      composer.requestSubmit();
    }
  };
  document.addEventListener("keydown", (event) => event.key === "Escape" && conversation.running && stop.click(), { signal });
  monitor.watch(signal, () => {
    const offered = EXAMPLES.filter(({ needs }) => !needs || (monitor.status?.[needs] ?? "none") !== "none");
    const buttons = offered.map((example) => h("button", { onclick: () => restart(example) }, example.name));
    show(examples, h("span.muted.small", "Examples"), buttons);
  });
  render();
  checkEditor();
  return h("div.stack", examples, h("div.try", h("section.card.stack", { "aria-label": "Conversation" }, turns, composer), form.element));
}
