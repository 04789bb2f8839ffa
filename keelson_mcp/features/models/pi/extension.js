// Lends Pi the host's tools. Pi's RPC mode relays an extension's dialogs over its own stdin and
// stdout, so those carry the calls: there is no socket, and no credential to guard.

const ask = async (ctx, question, details, signal) =>
  JSON.parse(await ctx.ui.input(question, JSON.stringify(details), { signal }));

export default function (pi) {
  if (process.env.KEELSON_PI_ENDPOINT) {
    pi.registerProvider("keelson", JSON.parse(process.env.KEELSON_PI_ENDPOINT));
  }

  let systemPrompt;
  pi.on("input", async (_, ctx) => {
    const turn = await ask(ctx, "turn", {});
    systemPrompt = turn.system;
    for (const { name, description, inputSchema } of turn.tools) {
      pi.registerTool({
        name,
        label: name,
        description: description ?? "",
        parameters: inputSchema,
        execute: (_id, args, signal, _onUpdate, ctx) => ask(ctx, "call", { name, args }, signal),
      });
    }
  });
  pi.on("before_agent_start", () => ({ systemPrompt }));

  // Pi ends with the turn, so a request that keeps the cache warm would be spent off the record.
  pi.on("cache_warming_decision", () => ({ action: "stop" }));
}
