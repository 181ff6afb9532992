// Models for the AI SDK that follow a script.

import { MockLanguageModelV4, simulateReadableStream } from "ai/test";

const usage = { inputTokens: { total: 1 }, outputTokens: { total: 1 } };

export const call = (toolName, input, toolCallId = "call_0") => ({
  type: "tool-call",
  toolName,
  toolCallId,
  input: typeof input === "string" ? input : JSON.stringify(input),
});

export const finish = (unified) => ({ type: "finish", finishReason: { unified, raw: unified }, usage });

/** Gives each of the responses in turn, and then repeats the last tool results that it was sent. */
export function modelThatCalls(...responses) {
  const echo = (prompt) => {
    const outputs = prompt.at(-1).content.flatMap((part) => part.output ?? []);
    const delta = JSON.stringify(outputs.map((output) => output.value ?? output.type));
    return [{ type: "text-start", id: "t" }, { type: "text-delta", id: "t", delta }, { type: "text-end", id: "t" }];
  };
  return new MockLanguageModelV4({
    async doStream({ prompt }) {
      const calls = responses.shift();
      const chunks = calls ?? echo(prompt);
      if (chunks.at(-1).type !== "finish") chunks.push(finish(calls ? "tool-calls" : "stop"));
      return { stream: simulateReadableStream({ chunks }) };
    },
  });
}

globalThis.AI_SDK_DEFAULT_PROVIDER = {
  specificationVersion: "v4",
  languageModel: () => modelThatCalls([call("refund_order", { order_id: "A-1", amount_cents: 500 })]),
};
