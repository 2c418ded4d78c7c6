// A tool loop on the Vercel AI SDK. Modes: default (item references), no_store (streamed, items inline).
// CommonJS, because only `require` looks for packages in NODE_PATH.
const { openai } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");
const { INSTRUCTIONS, MODEL, TURNS, readPage } = require("./task.cjs");

async function main(mode) {
  const request = {
    model: openai.responses(MODEL),
    instructions: INSTRUCTIONS,
    stopWhen: stepCountIs(100),
    tools: {
      read_page: tool({
        inputSchema: z.object({ number: z.number() }),
        execute: readPage,
      }),
    },
  };
  const messages = [];
  for (const turn of TURNS) {
    messages.push({ role: "user", content: turn });
    const result =
      mode === "no_store"
        ? streamText({ ...request, messages, providerOptions: { openai: { store: false } } })
        : await generateText({ ...request, messages });
    messages.push(...(await result.responseMessages));
    console.log((await result.steps).at(-1).text);
  }
}

main(process.argv[2]);
