// The Try view's state. It is kept for the tab, so that a reload goes on with an answer under way.

import { Answer } from "./answer.js";
import { callUntilAnswered, chosenModel, follow } from "./api.js";
import { DEFAULTS } from "./settings.js";

const storageKey = () => `conversation ${chosenModel() ?? ""}`;

export class Conversation {
  constructor() {
    const saved = JSON.parse(sessionStorage.getItem(storageKey()) ?? "{}");
    this.settings = { ...DEFAULTS, ...saved.settings };
    this.draft = saved.draft ?? "";
    /** Each has its request's `id`, `body` and rendered `prompt`, the messages that it `asked`, and its `answer`. */
    this.turns = (saved.turns ?? []).map((turn) => ({ ...turn, answer: new Answer(turn.answer) }));
  }

  get running() {
    return this.turns.find((turn) => !turn.answer.ending);
  }

  /** The tool calls whose results the model waits for. */
  get openCalls() {
    const answer = this.turns.at(-1)?.answer;
    return answer?.ending?.finish_reason === "tool_calls" ? answer.calls : [];
  }

  /** The messages so far. A turn that failed is left out. */
  get history() {
    return this.turns.flatMap(({ asked, answer }) => {
      if (answer.ending?.type !== "done") return asked.filter((message) => message.role === "tool");
      const calls = answer.ending.finish_reason === "tool_calls" ? answer.calls : [];
      const toolCalls = calls.map(({ id, result, ...called }) => ({ id, type: "function", function: called }));
      return [...asked, { role: "assistant", content: answer.content, tool_calls: calls.length ? toolCalls : undefined }];
    });
  }

  /** The id is chosen and saved before the request is sent, so sending it again after a reload runs it once. */
  add(asked, body, prompt) {
    const random = [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0"));
    const turn = { id: `try-${random.join("")}`, asked, body: JSON.parse(JSON.stringify(body)), prompt, answer: new Answer() };
    this.turns.push(turn);
    this.draft = "";
    this.save();
    return turn;
  }

  /** Sends the turn if need be, and reads its answer to the end, or until the signal aborts. */
  async run(turn, signal, changed) {
    try {
      if (!turn.isStored) await callUntilAnswered("PUT", `requests/${turn.id}`, { body: turn.body, signal });
      turn.isStored = true;
      this.save();
      if (turn.isStopped) await this.stop(turn, signal);
      await follow(turn.id, turn.answer, signal, changed);
    } catch (error) {
      if (signal.aborted || error.status === 401) return;
      turn.answer.ending = { type: "error", code: error.code ?? "error", stage: "gateway", message: error.message };
    }
    if (signal.aborted) return;
    this.save();
    changed();
  }

  async stop(turn, signal) {
    turn.isStopped = true;
    this.save();
    // If the cancel fails, the request is gone or the view was left, and `run` deals with both.
    if (turn.isStored) await callUntilAnswered("POST", `requests/${turn.id}/cancel`, { signal }).catch(() => {});
  }

  save() {
    // An unfinished answer is read again from its start. Only the latest turns keep their long body and prompt.
    const turns = this.turns.map((turn, at) => ({
      ...turn,
      ...(at < this.turns.length - 3 && { body: null, prompt: null }),
      answer: turn.answer.ending ? turn.answer : null,
    }));
    try {
      sessionStorage.setItem(storageKey(), JSON.stringify({ ...this, turns }));
    } catch {
      sessionStorage.removeItem(storageKey()); // It is over the browser's quota, and an older copy would mislead.
    }
  }
}
