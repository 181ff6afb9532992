/** Where a tool call stands in the AI SDK's messages, which is what its key is made of. */

/**
 * @typedef {import("ai").ModelMessage} ModelMessage
 * @typedef {{step: number, position: number}} Place
 * @typedef {Place & {call: import("ai").ToolCallPart, approvalId: string, approved: boolean, reason?: string}} Answered
 */

/** @param {ModelMessage | undefined} message @returns {any[]} */
const partsOf = (message) => (Array.isArray(message?.content) ? message.content : []);

/** @param {ModelMessage[]} messages */
const responsesIn = (messages) => messages.filter((message) => message.role === "assistant").length;

/**
 * The calls to `names` that the last message approves or denies, and that have not run yet.
 * @param {ModelMessage[]} messages @param {string[]} names @returns {Answered[]}
 */
export function answeredCalls(messages, names) {
  const last = messages.at(-1)?.role === "tool" ? partsOf(messages.at(-1)) : [];
  return last.flatMap(({ type, approvalId, approved, reason }) => {
    if (type !== "tool-approval-response") return [];
    /** @param {any} part */
    const isRequest = (part) => part.type === "tool-approval-request" && part.approvalId === approvalId;
    const index = messages.findLastIndex((message) => partsOf(message).some(isRequest));
    if (index < 0) return [];
    const parts = partsOf(messages[index]);
    const { toolCallId } = parts.find(isRequest);
    const results = messages.slice(index + 1).flatMap(partsOf);
    /** @param {string} id */
    const outputOf = (id) => results.find((part) => part.type === "tool-result" && part.toolCallId === id)?.output;
    // The SDK answers a call whose input is not JSON by itself, so that one never took a position.
    const calls = parts
      .filter((part) => part.type === "tool-call" && names.includes(part.toolName))
      .filter((part) => !wasUnreadable(part.input, outputOf(part.toolCallId)));
    const position = calls.findIndex((part) => part.toolCallId === toolCallId);
    if (position < 0 || (outputOf(toolCallId)?.type ?? "execution-denied") !== "execution-denied") return [];
    const step = responsesIn(messages.slice(0, index));
    return [{ call: calls[position], step, position, approvalId, approved, reason }];
  });
}

/**
 * A page's transcript keeps such an input as text. The SDK's own has `{}`, like a call without arguments that threw.
 * @param {unknown} input @param {{type: string, value?: unknown} | undefined} output
 */
const wasUnreadable = (input, output) =>
  output?.type === "error-text" && (typeof input !== "object" || /^(\w+: )?Invalid input for tool /.test(`${output.value}`));

/** The messages, with a denial in the last one turned into an approval. @param {ModelMessage[]} messages @param {Answered} denial */
export function withoutDenial(messages, { approvalId, call }) {
  const content = partsOf(messages.at(-1))
    .filter((part) => part.toolCallId !== call.toolCallId)
    .map((part) => (part.approvalId === approvalId ? { type: part.type, approvalId, approved: true } : part));
  return /** @type {ModelMessage[]} */ ([...messages.slice(0, -1), { role: "tool", content }]);
}

/** Gives each new call its place. The SDK hands all calls of one response the same array of messages. */
export class Places {
  /** @type {WeakMap<ModelMessage[], {step: number, calls: {id: string, taken: boolean}[]}>} */
  #responses = new WeakMap();
  #nextStep;

  /** `prepareStep` may shorten what `add` sees, and an approval is placed by the whole. @param {ModelMessage[]} transcript */
  constructor(transcript) {
    this.#nextStep = responsesIn(transcript);
  }

  /** For a call that has just arrived. @param {ModelMessage[]} messages @param {string} id @returns {Place} */
  add(messages, id) {
    let response = this.#responses.get(messages);
    if (!response) {
      // A history that is being shortened gives one count twice.
      response = { step: Math.max(responsesIn(messages), this.#nextStep), calls: [] };
      this.#nextStep = response.step + 1;
      this.#responses.set(messages, response);
    }
    return { step: response.step, position: response.calls.push({ id, taken: false }) - 1 };
  }

  /** For a call that is to run. Ids may repeat. @param {ModelMessage[]} messages @param {string} id @returns {Place} */
  take(messages, id) {
    const response = this.#responses.get(messages);
    const call = response?.calls.find((call) => call.id === id && !call.taken);
    if (!response || !call) {
      this.add(messages, id);
      return this.take(messages, id);
    }
    call.taken = true;
    return { step: response.step, position: response.calls.indexOf(call) };
  }
}
