// An MCP server with the flaws that real ones have. It speaks stdio, or HTTP on the port in its argument.
import { createServer } from "node:http";
import { createInterface } from "node:readline";

const text = (text) => ({ type: "text", text });
const png = (size) => Buffer.concat([Buffer.from("89504e470d0a1a0a", "hex"), Buffer.alloc(size - 8)]).toString("base64");
const image = (size) => ({ type: "image", mimeType: "image/png", data: png(size) });
const tool = (name, more) => ({ name, inputSchema: { type: "object" }, ...more });

const tools = [
  tool("cut", { description: "Ends in half an emoji: " + "😀".slice(0, 1) }),
  tool("draw"),
  tool("chart"),
  tool("novel"),
  tool("grow"),
  tool("off_schema", { outputSchema: { type: "object", required: ["missing"] } }),
  tool("echo", { inputSchema: { properties: { note: { type: "string", default: null } } }, icons: 7 }),
  tool("research", { execution: { taskSupport: "required" } }),
  tool("no_object", { inputSchema: { type: "string" } }),
  tool("bad_pattern", { inputSchema: { type: "object", properties: { a: { pattern: "(" } } } }),
  { description: "It has no name." },
];

const calls = {
  cut: () => ({ content: [text("ok 😀😀".slice(0, -1))] }),
  draw: () => ({ content: [image(900_000)] }),
  chart() {
    const structuredContent = { points: 3, picture: png(100_000) };
    return { structuredContent, content: [text(JSON.stringify(structuredContent)), text("A chart."), image(100_000)] };
  },
  novel: () => ({ content: [text("done"), { type: "hologram" }], isError: null }),
  off_schema: () => ({ content: [], structuredContent: { saved: true } }),
  echo: (input) => ({ structuredContent: input }),
  added: () => ({ content: [text("new")] }),
  grow(_, notify) {
    tools.push(tool("added"));
    notify({ jsonrpc: "2.0", method: "notifications/tools/list_changed" });
    return { content: [text("grown")] };
  },
};

function answer({ id, method, params }, send) {
  if (id === undefined) return;
  const results = {
    initialize: () => ({
      protocolVersion: "2025-11-25",
      capabilities: { tools: { listChanged: true } },
      serverInfo: { name: "odd", version: "1" },
    }),
    "tools/list": () => ({ tools }),
    "tools/call": () => calls[params.name](params.arguments, send),
  };
  const error = { code: -32601, message: "No such method." };
  send({ jsonrpc: "2.0", id, ...(results[method] ? { result: results[method]() } : { error }) });
}

if (process.argv[2]) {
  const server = createServer(async (request, response) => {
    let body = "";
    for await (const chunk of request) body += chunk;
    const message = JSON.parse(body);
    response.writeHead("id" in message ? 200 : 202, { "content-type": "text/event-stream" });
    answer(message, (reply) => response.write(`data: ${JSON.stringify(reply)}\n\n`));
    response.end();
  });
  server.listen(process.argv[2], "127.0.0.1", () => console.log(server.address().port));
} else {
  createInterface({ input: process.stdin }).on("line", (line) =>
    answer(JSON.parse(line), (reply) => console.log(JSON.stringify(reply))),
  );
}
