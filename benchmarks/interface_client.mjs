// Times the JavaScript client and the AI SDK's tools. Each line in is {how, input, calls}; each line out is the times.

import { createInterface } from "node:readline";

import { connect, toolScope } from "../bridge/web/server/index.js";

const bus = await connect();
const session = bus.session("node", { principal: "user", tools: ["keep"] });
let turns = 0;

const ways = {
  client: async () => async (input) => (await session.call("keep", input)).output,
  // What the SDK does with a tool for each call of a model.
  async tools() {
    const { tools, toolApproval } = await toolScope(session, { turn: `turn-${turns++}`, messages: [] });
    return async (input, number) => {
      const context = { toolCallId: `call_${number}`, messages: [] };
      await toolApproval.keep(input, context);
      return tools.keep.execute(input, context);
    };
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { how, input, calls } = JSON.parse(line);
  const call = await ways[how]();
  const seconds = [];
  const before = process.cpuUsage();
  for (let number = 0; number < calls; number++) {
    const began = performance.now();
    const output = await call(input, number);
    seconds.push((performance.now() - began) / 1000);
    if (output?.length !== input.records.length) throw new Error(`A call gave ${JSON.stringify(output)}.`);
  }
  const { user, system } = process.cpuUsage(before);
  console.log(JSON.stringify({ seconds, cpu: (user + system) / 1e6 }));
}
await bus.close();
