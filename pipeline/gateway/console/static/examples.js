// What the Try view offers to load. `needs` names the status field of a format that the model must have.

const pretty = (value) => JSON.stringify(value, null, 2);
const object = (properties) => ({ type: "object", properties, required: Object.keys(properties) });

const BOOKING = pretty(
  object({
    guest: { type: "string", maxLength: 40 },
    city: { type: "string", maxLength: 40 },
    nights: { type: "integer", minimum: 1, maximum: 30 },
    breakfast: { type: "boolean" },
  }),
);
const WEATHER = {
  type: "function",
  function: { name: "get_weather", description: "Today's weather in a city.", parameters: object({ city: { type: "string" } }) },
};

export const EXAMPLES = [
  { name: "A question", draft: "In two sentences, what does a watermill do?", maxTokens: "120" },
  {
    name: "Extract fields",
    draft: "Nora Haddad would like a room in Vienna for 3 nights. Give her booking as JSON.",
    kind: "schema",
    schema: BOOKING,
    temperature: "0",
  },
  {
    name: "Close in time",
    draft: "Write a long story about a miller, with its title and its moral, as JSON.",
    kind: "schema",
    schema: pretty(object({ title: { type: "string" }, story: { type: "string" }, moral: { type: "string" } })),
    maxTokens: "64",
  },
  {
    name: "A regex",
    draft: "When did people first land on the Moon? Give the date as YYYY-MM-DD.",
    kind: "regex",
    regex: "(19|20)[0-9]{2}-[01][0-9]-[0-3][0-9]",
    temperature: "0",
  },
  {
    name: "Reason first",
    needs: "reasoning_parser",
    draft: "A mill grinds 12 sacks in 3 hours. How long does it take for 30 sacks?",
    budget: "200",
  },
  {
    name: "Call a tool",
    needs: "tool_call_parser",
    draft: "What is the weather in Oslo today?",
    kind: "tools",
    tools: pretty([WEATHER]),
  },
];
