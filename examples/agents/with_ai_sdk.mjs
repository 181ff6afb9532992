// An agent on AI SDK 7. Start shop.py, and in a Node project:
//   npm install --install-links PATH/TO/toolbus/bridge/web ai@7 @nats-io/transport-node
//   node with_ai_sdk.mjs PROVIDER/MODEL

import { stepCountIs, streamText } from "ai";
import { connect, toolScope } from "toolbus/server";

const model = process.argv[2];
const bus = await connect();
const session = bus.session(`chat-${crypto.randomUUID()}`, {
  principal: "ann",
  tools: ["look_up_order", "refund_order"],
});
const scope = await toolScope(session, {
  turn: "turn-1",
  messages: [{ role: "user", content: "Refund 5 dollars of order A-1." }],
  model,
});
const result = streamText({ model, ...scope, stopWhen: stepCountIs(10) });
for await (const text of result.textStream) process.stdout.write(text);
console.log();
await bus.close();
