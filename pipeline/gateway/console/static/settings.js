// The Try view's settings: their form, and the part of a request's body that they make.

import { h, labelled, options, show } from "./dom.js";

export const DEFAULTS = { system: "", kind: "text", schema: "", regex: "", tools: "", budget: "", maxTokens: "512", temperature: "" };
const KINDS = { text: "Free text", schema: "JSON schema", regex: "Regex", tools: "Tools" };
const HINTS = { schema: '{"type": "object", "properties": {…}}', regex: "[0-9]{4}", tools: '[{"type": "function", "function": {…}}]' };
const NUMBERS = { maxTokens: "max_tokens", budget: "thinking_token_budget", temperature: "temperature" };

/** Throws an error with a `param`, as the gateway's have, if the editor's text is not JSON. */
export function bodyOf(settings, messages) {
  const body = { messages: settings.system.trim() ? [{ role: "system", content: settings.system }, ...messages] : messages };
  for (const [name, field] of Object.entries(NUMBERS)) if (settings[name] !== "") body[field] = Number(settings[name]);
  if (settings.kind === "text") return body;
  const text = settings[settings.kind];
  const fault = (message) => Object.assign(new Error(message), { param: "structured_outputs" });
  if (!text.trim()) throw fault("This is empty. Fill it in, or choose free text.");
  if (settings.kind === "regex") return { ...body, structured_outputs: { regex: text.replace(/\n+$/, "") } };
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw fault(`This is not JSON. ${error.message}`);
  }
  if (settings.kind === "tools") return { ...body, tools: value };
  return { ...body, structured_outputs: { json: value }, on_length: "close", field_confidence: true, schema_in_prompt: true };
}

export const isAboutEditor = (error) => /^(structured_outputs|tools)/.test(error.param ?? "");

/** The form edits `settings` in place, and calls `changed` with the name of each one that it has edited. */
export function settingsForm(settings, changed) {
  const edit = (name) => (event) => {
    settings[name ?? settings.kind] = event.target.value;
    if (name === "kind") fill();
    changed(name);
  };
  const number = (name, more) => h("input", { type: "number", min: 0, placeholder: "default", oninput: edit(name), ...more });
  const controls = {
    kind: h("select", { oninput: edit("kind") }, options(KINDS)),
    system: h("textarea", { rows: 2, oninput: edit("system") }),
    maxTokens: number("maxTokens", { min: 1 }),
    budget: number("budget"),
    temperature: number("temperature", { step: "any" }),
  };
  const editor = h("textarea.mono", { spellcheck: "false", "aria-describedby": "verdict", oninput: edit() });
  const verdict = h("div.small", { id: "verdict", role: "status" });
  const editing = h("div.stack.tight", editor, verdict);

  function fill() {
    for (const [name, control] of Object.entries(controls)) control.value = settings[name];
    editing.hidden = settings.kind === "text";
    const rows = settings.kind === "regex" ? 3 : 14;
    Object.assign(editor, { rows, value: settings[settings.kind] ?? "", placeholder: HINTS[settings.kind], ariaLabel: KINDS[settings.kind] });
  }

  /** Says beside the editor what was found in its text. With no arguments it says nothing. */
  function judge(text, tone) {
    editor.ariaInvalid = tone === "bad";
    show(verdict, text && h(`p.note.${tone}`, text));
  }

  fill();
  const element = h(
    "section.card.stack",
    { "aria-label": "Settings" },
    labelled("Answer with", controls.kind),
    editing,
    h(
      "div.numbers",
      labelled("Max tokens", controls.maxTokens),
      labelled("Thinking budget", controls.budget),
      labelled("Temperature", controls.temperature),
    ),
    labelled("System message", controls.system),
  );
  return { element, editor, fill, judge };
}
