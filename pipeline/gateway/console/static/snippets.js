// A request as a command or a program. Whatever the user typed stays inside a quoted string.

import { chosenModel, hasKey } from "./api.js";
import { h, show, switcher } from "./dom.js";
import { monitor } from "./status.js";

// JSON leaves these as they are, and a terminal would act on them or reorder the line.
const UNSAFE = /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;
const unicodeEscape = (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
const json = (value) => JSON.stringify(value, null, 2).replace(UNSAFE, unicodeEscape);
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function python(value, indent = "") {
  if (value === null || typeof value === "boolean") return { null: "None", true: "True", false: "False" }[value];
  if (typeof value !== "object") return json(value);
  const [inner, isList] = [`${indent}    `, Array.isArray(value)];
  const lines = Object.entries(value).map(([key, each]) => `${inner}${isList ? "" : `${json(key)}: `}${python(each, inner)},\n`);
  return `${isList ? "[" : "{"}\n${lines.join("")}${indent}${isList ? "]" : "}"}`;
}

const WRITERS = {
  curl(body) {
    const lines = [
      `curl ${quoted(new URL("v1/chat/completions", location.href).href)}`,
      "-H 'Content-Type: application/json'",
      hasKey() && '-H "Authorization: Bearer $API_KEY"',
      `-d ${quoted(json(chosenModel() ? { model: chosenModel(), ...body } : body))}`,
    ];
    return lines.filter(Boolean).join(" \\\n  ");
  },
  nats(body, { prefix, tenant }) {
    // The `nats` command reads {{ as the start of a template. In JSON it can only stand inside a string.
    const text = json(body).replace(/(?<=\{)\{/g, unicodeEscape);
    return [
      "id=try-$(date +%s)-$$",
      `nats subscribe --count 1 "${prefix}.results.${tenant}.$id" &`,
      `nats request "${prefix}.requests.${tenant}.$id" ${quoted(text)}`,
    ].join("\n");
  },
  Python(body, { prefix, tenant }) {
    const client = `SyncClient(prefix=${json(prefix)}, tenant=${json(tenant)})`;
    return `from headrace import SyncClient\n\nbody = ${python(body)}\nwith ${client} as client:\n    print(client.ask(body).message)`;
  },
};

export function snippetsOf(body) {
  const code = h("pre", { tabindex: 0 });
  const said = h("span.muted.small", { role: "status" });
  async function copy() {
    try {
      await navigator.clipboard.writeText(code.textContent);
      show(said, "Copied.");
    } catch {
      // A page that was not served over HTTPS or from loopback has no clipboard.
      getSelection().selectAllChildren(code);
      show(said, "Selected. Copy it with the keyboard.");
    }
  }
  const languages = switcher(Object.keys(WRITERS), (language) => {
    show(code, WRITERS[language](body, monitor.status ?? { prefix: "llm", tenant: "default" }));
    show(said);
  });
  const copying = h("div.row", said, h("button.small", { type: "button", onclick: copy }, "Copy"));
  return h("div.stack.tight", h("div.row.apart", h("div.row", languages), copying), code);
}
