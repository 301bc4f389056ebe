// Shows a JSON answer as a table of its values, with the unsure and the shortened ones marked.

import { badge, h, table } from "./dom.js";

const UNSURE_BELOW = 0.6;
const MAX_ROWS = 500;

/** A number as it was written, since a float would round a long one. */
class Literal {
  constructor(text) {
    this.text = text;
  }
}

/** Null unless the text is a JSON object or list. */
export function fieldsOf(text, { confidence = {}, shortened = [] }) {
  let root;
  try {
    root = JSON.parse(text, (_, value, about) => (typeof value === "number" ? new Literal(about?.source ?? `${value}`) : value));
  } catch {
    return null;
  }
  if (!isContainer(root)) return null;
  const cut = new Set(shortened);
  const found = [...rowsOf(root, "", cut)];
  const rows = found.slice(0, MAX_ROWS).map(([pointer, shown]) => {
    const sureness = confidence[pointer];
    const figure = sureness?.toFixed(2);
    let mark = sureness < UNSURE_BELOW ? badge(`unsure ${figure}`, "warn") : h("span.muted.small", figure);
    if (cut.has(pointer)) mark = badge("shortened", "bad");
    return [h("span.mono", nameOf(pointer)), h("span.text", shown), mark];
  });
  return [
    table("fields", ["Field", "Value", "Confidence"], rows),
    found.length > MAX_ROWS && h("p.muted.small", `The first ${MAX_ROWS} of ${found.length} fields. JSON has them all.`),
  ];
}

function* rowsOf(value, pointer, cut) {
  if (!isContainer(value)) return yield [pointer, value instanceof Literal ? value.text : String(value) || '""'];
  const entries = Object.entries(value);
  for (const [key, inner] of entries) {
    yield* rowsOf(inner, `${pointer}/${key.replaceAll("~", "~0").replaceAll("/", "~1")}`, cut);
  }
  if (cut.has(pointer)) yield [pointer, h("span.muted", "There may have been more.")];
  else if (!entries.length) yield [pointer, JSON.stringify(value)];
}

const isContainer = (value) => typeof value === "object" && value !== null && !(value instanceof Literal);

const nameOf = (pointer) => pointer.slice(1).replaceAll("/", ".").replaceAll("~1", "/").replaceAll("~0", "~") || "(all)";
