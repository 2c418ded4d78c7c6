// The pi extension of `compaction-proxy run`.

import { learnRoute, reroute } from "./reroute.js";

const isRouted = (model) => model?.api.endsWith("-responses");

export default function (pi) {
  reroute();

  const warn = (model, context) => {
    if (!model || isRouted(model)) return;
    const warning = `compaction-proxy: ${model.id} does not use the Responses API, so it bypasses the proxy.`;
    if (context.hasUI) context.ui.notify(warning, "warning");
    else console.error(warning);
  };
  pi.on("session_start", (_, context) => warn(context.model, context));
  pi.on("model_select", (event, context) => warn(event.model, context));

  // This API prefers a WebSocket, whose route must be known beforehand.
  pi.on("before_provider_request", async (_, { model }) => {
    if (model?.api !== "openai-codex-responses") return;
    await learnRoute(model.baseUrl.replace(/(\/codex(\/responses)?)?\/*$/, "/codex")).catch(() => {});
  });

  // pi would compact just before the proxy does. /compact, and its recovery from an overflow, still work.
  pi.on("session_before_compact", ({ reason }, { model }) => {
    const isOurs = process.env.COMPACTION_RUN_COMPACTS === "true" && isRouted(model);
    return isOurs && reason === "threshold" ? { cancel: true } : undefined;
  });
}
