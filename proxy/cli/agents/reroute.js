// Runs inside an agent, and sends its Responses calls through the proxy of `compaction-proxy run`.
//
// The agent chooses provider, address and key as it always does. Only then is the call diverted, to a route
// that leads to that same address. So no key can reach another provider, whatever the agent's settings are.

const SWITCHBOARD = process.env.COMPACTION_RUN_SWITCHBOARD;
const RESPONSES = /^(https?:\/\/[^?#]*?)(\/responses(?:\/compact|\/input_tokens)?(?:\?.*)?)$/;
const OTHER_APIS = /^[^?#]*\/(chat\/completions|v1\/messages)(?:\?|$)/;

// An agent may load its extensions more than once.
const state = (globalThis[Symbol.for("compaction-proxy")] ??= { routes: new Map(), told: new Set() });

async function ask(question, body) {
  const reply = await state.fetch(`${SWITCHBOARD}/${question}`, { method: "POST", body });
  if (!reply.ok) throw new Error(`compaction-proxy run answered ${reply.status}`);
  return reply.text();
}

export async function learnRoute(base) {
  if (!state.routes.has(base)) state.routes.set(base, await ask("route", base));
  return state.routes.get(base);
}

async function diverted(url, headers) {
  const [, base, rest] = RESPONSES.exec(url) ?? [];
  // AWS signs the body, which must then not change.
  if (base && !new Headers(headers).get("authorization")?.startsWith("AWS4-")) {
    return (await learnRoute(base)) + rest;
  }
  const api = base ? "signed" : OTHER_APIS.exec(url)?.[1];
  if (api && !state.told.has(api)) {
    state.told.add(api);
    await ask("bypassed", api);
  }
  return url;
}

export function reroute() {
  if (state.fetch) return;
  const { fetch, WebSocket } = globalThis;
  state.fetch = fetch;

  const rerouted = async (resource, options) => {
    const request = typeof resource?.url === "string" ? resource : undefined;
    if ((options?.method ?? request?.method)?.toUpperCase() !== "POST") return fetch(resource, options);
    const url = request?.url ?? String(resource);
    // An agent that outlives `run` goes on without it.
    const target = await diverted(url, options?.headers ?? request?.headers).catch(() => url);
    if (target === url) return fetch(resource, options);
    return fetch(request ? new Request(target, request) : target, options);
  };
  globalThis.fetch = Object.assign(rerouted, fetch);

  globalThis.WebSocket = class extends WebSocket {
    constructor(url, ...options) {
      const [, base, rest] = RESPONSES.exec(String(url).replace(/^ws/, "http")) ?? [];
      // A constructor cannot wait for a route. Refused a socket, an agent uses HTTP, which can.
      if (base && !state.routes.has(base)) throw new Error("compaction-proxy has no route for this socket yet");
      super(base ? (state.routes.get(base) + rest).replace(/^http/, "ws") : url, ...options);
    }
  };
}
