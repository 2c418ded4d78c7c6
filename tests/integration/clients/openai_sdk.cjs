// A tool loop on the `openai` package for Node. Modes: plain, stream (its helper), chained_stream.
const { OpenAI } = require("openai");
const { INSTRUCTIONS, MODEL, TURNS, readPage } = require("./task.cjs");

const parameters = { type: "object", properties: { number: { type: "integer" } }, required: ["number"] };
const REQUEST = {
  model: MODEL,
  instructions: INSTRUCTIONS,
  tools: [{ type: "function", name: "read_page", parameters }],
};

async function streamed(client, request) {
  const stream = client.responses.stream(request);
  let text = "";
  stream.on("response.output_text.delta", (event) => (text += event.delta));
  const response = await stream.finalResponse();
  const parts = response.output.filter((item) => item.type === "message").flatMap((item) => item.content);
  if (text !== parts.map((part) => part.text).join("")) throw new Error(`the deltas said: ${text}`);
  // The helper adds these, and a provider refuses them as input.
  parts.forEach((part) => delete part.parsed);
  response.output.forEach((item) => delete item.parsed_arguments);
  return response;
}

async function main(mode) {
  const client = new OpenAI();
  const history = [];
  let response;
  for (const turn of TURNS) {
    let items = [{ role: "user", content: turn }];
    while (items.length) {
      history.push(...items);
      const given = mode === "chained_stream" ? { input: items, previous_response_id: response?.id } : { input: history };
      const request = { ...REQUEST, ...given };
      response = await (mode === "plain" ? client.responses.create(request) : streamed(client, request));
      history.push(...response.output);
      items = response.output
        .filter((item) => item.type === "function_call")
        .map(({ call_id, arguments: text }) => ({
          type: "function_call_output",
          call_id,
          output: readPage(JSON.parse(text)),
        }));
    }
    console.log(response.output.at(-1).content[0].text);
  }
}

main(process.argv[2]);
