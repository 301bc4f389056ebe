// An agent loop with nothing but the NATS client: ask, run the tools that the model calls, and ask again.
//
//   npm install && node agent.js "What is the weather in Oslo?"
//
// It needs a model that calls tools, such as Qwen/Qwen3-0.6B.

import { randomUUID } from "node:crypto";
import { jetstream } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

const url = process.env.HEADRACE_NATS_URL ?? "nats://127.0.0.1:4222";
const prefix = process.env.HEADRACE_PREFIX ?? "llm";
const tenant = process.env.HEADRACE_TENANT ?? "default";
const MAX_TURNS = 8;

const tools = [
  {
    type: "function",
    function: {
      name: "weather",
      description: "The weather in a city, now.",
      parameters: {
        type: "object",
        properties: { city: { type: "string" } },
        required: ["city"],
        additionalProperties: false,
      },
    },
  },
];
// A made-up forecast: call your own services here.
const implementations = { weather: ({ city }) => `${city}: rain, 7 C` };

/** Store a request, and read its result from the stream, so that a reconnect cannot make us miss it. */
async function ask(js, body) {
  const id = randomUUID();
  await js.publish(`${prefix}.requests.${tenant}.${id}`, JSON.stringify(body));
  const record = await js.consumers.get(`${prefix.toUpperCase()}_RESULTS`, {
    filter_subjects: `${prefix}.log.results.${tenant}.${id}`,
  });
  for await (const stored of await record.consume()) {
    const result = stored.json();
    if (result.error) throw new Error(`${result.error.code}: ${result.error.message}`);
    return result;
  }
  throw new Error("the connection closed before the result came");
}

async function solve(js, question) {
  const messages = [{ role: "user", content: question }];
  for (let turn = 0; turn < MAX_TURNS; turn++) {
    const { message, finish_reason } = await ask(js, { messages, tools, stream: false });
    if (finish_reason === "stop") return message.content;
    // With any other finish reason a call may be cut short, and must not run.
    if (finish_reason !== "tool_calls") throw new Error(`the request ended with ${finish_reason}`);
    messages.push(message);
    for (const { id, function: call } of message.tool_calls) {
      const content = implementations[call.name](JSON.parse(call.arguments));
      console.log(JSON.stringify({ called: call.name, returned: content }));
      messages.push({ role: "tool", tool_call_id: id, content });
    }
  }
  throw new Error(`no answer after ${MAX_TURNS} turns`);
}

const connection = await connect({ servers: url.split(","), maxReconnectAttempts: -1 });
try {
  const answer = await solve(jetstream(connection), process.argv[2] ?? "What is the weather in Oslo?");
  console.log(JSON.stringify({ answer }));
} finally {
  await connection.close();
}
