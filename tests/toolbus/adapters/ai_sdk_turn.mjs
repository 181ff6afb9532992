// Runs turns of the real AI SDK for test_ai_sdk.py. Each line in is a turn, or "abort"; each line out is what came of one.

import { createInterface } from "node:readline";

import { convertToModelMessages, readUIMessageStream, stepCountIs, streamText } from "ai";
import { connect, defaultKey, toolScope } from "toolbus/server";

import { call, finish, modelThatCalls } from "./stand_in.mjs";

const bus = await connect();
let stop = new AbortController();

function refuse() {
  throw new Error("The page has gone.");
}

async function turn({ session: id, tools, responses = [], chat, earlier = [], ends, askAbove, byOrder, window, deaf, history, overtakenWith, options }) {
  stop = new AbortController();
  const script = responses.map((calls) => [...calls.map((each) => call(...each)), ...(ends ? [finish(ends)] : [])]);
  const model = modelThatCalls(...script);
  const progress = [];
  const ui = [...earlier, { role: "user", parts: [{ type: "text", text: "Go." }] }, ...(chat ? [chat] : [])];
  const session = bus.session(id, { principal: "ann", tools });
  if (overtakenWith) {
    // Another window approves a changed input just after the scope has looked the call up.
    const lookUp = session.lookUp.bind(session);
    session.lookUp = async (...given) => {
      const found = await lookUp(...given);
      await session.decide(found.callId, true, { input: overtakenWith });
      return found;
    };
  }
  const scope = await toolScope(session, {
    turn: "t",
    messages: history ?? (await convertToModelMessages(ui)),
    model,
    needsApproval: (_, input) => input.cents > askAbove,
    key: (_, input) => (byOrder ? input.order_id.toUpperCase() : undefined),
    onProgress: (data) => progress.push(data),
    ...(deaf && { [deaf]: refuse }),
    ...options,
  });
  const result = streamText({
    model,
    ...scope,
    stopWhen: stepCountIs(9),
    abortSignal: stop.signal,
    prepareStep: ({ messages }) => (window ? { messages: [messages[0], ...messages.slice(earlier.length + 1).slice(-2)] } : {}),
  });
  // The page's view of the reply, as `useChat` would build it and post it back.
  let message = chat;
  for await (message of readUIMessageStream({ message: chat, stream: result.toUIMessageStream() }));
  const said = message.parts.findLast((part) => part.type === "text");
  const offered = model.doStreamCalls[0]?.tools ?? [];
  const made = await result.responseMessages.then(undefined, () => []);
  return { chat: message, told: said ? JSON.parse(said.text) : null, offered, progress, made };
}

/** Uses a session by itself: `steps` are its methods with their arguments. */
async function direct({ session: id, tools, steps }) {
  const session = bus.session(id, { principal: "ann", tools });
  const told = [];
  for (const [method, ...rest] of steps) {
    told.push(await session[method](...rest).then((result) => result.forModel(), (error) => error.code));
  }
  return told;
}

/** Answers what a flow waits for. */
async function ship({ session: id, tools, shipTo }) {
  const session = bus.session(id, { principal: "ann", tools });
  const { state, callId, waitingFor } = await session.call("ship");
  await session.signal(waitingFor[0].call_id, waitingFor[0].name, shipTo);
  return [state, (await session.wait(callId)).output];
}

for await (const line of createInterface({ input: process.stdin })) {
  const order = JSON.parse(line);
  if (order === "abort") stop.abort();
  else if (order.keys) console.log(JSON.stringify(order.keys.map((parts) => defaultKey(...parts))));
  else if (order.steps) console.log(JSON.stringify(await direct(order)));
  else if (order.shipTo) console.log(JSON.stringify(await ship(order)));
  else turn(order).then((outcome) => console.log(JSON.stringify(outcome)));
}
await bus.close();
