/** The tool scope for AI SDK 7: what a model may call in one turn. */

import { jsonSchema } from "ai";

import { BusUnavailable, CallFailed, ToolbusError } from "./errors.js";
import { checkedText, defaultKey } from "./keys.js";
import { offeredSchema } from "./schema.js";
import { Places, answeredCalls, withoutDenial } from "./transcript.js";

/**
 * @typedef {import("ai").ModelMessage} ModelMessage
 * @typedef {import("./result.js").Result} Result
 * @typedef {import("./session.js").Session} Session
 * @typedef {import("./session.js").ToolSpec} ToolSpec
 * @typedef {import("./transcript.js").Place} Place
 * @typedef {{toolCallId: string, messages: ModelMessage[], abortSignal?: AbortSignal | undefined}} CallContext
 * @typedef {{spec: ToolSpec, input: any, id: string, place: Place}} Call
 *
 * @typedef {object} ScopeOptions
 * @property {string} turn Names the turn. It must be the same after an approval or a restart.
 * @property {ModelMessage[]} messages The transcript so far. Denials in it are passed on to the bus.
 * @property {import("ai").LanguageModel} [model] Recorded with each call, and shown to policy.
 * @property {(tool: ToolSpec, input: any) => string | undefined | Promise<string | undefined>} [key] A business id.
 * @property {(tool: ToolSpec, input: any) => boolean | Promise<boolean>} [needsApproval] True asks the user first.
 * @property {boolean} [waitForApproval] Wait for an operator, instead of telling the model that the call is parked.
 * @property {"return" | "throw"} [errors]
 * @property {number} [timeout] Seconds.
 * @property {number} [startWithin] Seconds.
 * @property {number} [maxOutputBytes] By default 32 KiB.
 * @property {(result: Result, toolCallId: string) => void} [onResult] The model gets only `result.forModel()`.
 * @property {(data: unknown, toolCallId: string) => void} [onProgress]
 */

const NO_ANSWER = "The bus did not answer, and the call may still run. Do not call it again; tell the user.";

/**
 * The session's tools for one request. Spread it into `streamText` or `generateText`.
 * @param {Session} session @param {ScopeOptions} options
 */
export async function toolScope(session, options) {
  checkedText("A turn", options.turn);
  if (!Array.isArray(options.messages)) throw new TypeError("messages must be the list of model messages so far.");
  const specs = await session.definitions();
  const turn = new Turn(session, specs, options);
  /** @template T @param {(spec: ToolSpec) => T} make */
  const byName = (make) => Object.fromEntries(specs.map((spec) => [spec.name, make(spec)]));
  return {
    messages: await turn.passOnDenials(options.messages),
    activeTools: specs.map((spec) => spec.name),
    /** @type {import("ai").ToolSet} */
    tools: byName((spec) => ({
      description: spec.description,
      inputSchema: jsonSchema(offeredSchema(spec.input_schema)),
      execute: (/** @type {unknown} */ input, /** @type {CallContext} */ context) => turn.execute(spec, input, context),
    })),
    toolApproval: byName(
      (spec) => (/** @type {unknown} */ input, /** @type {CallContext} */ context) => turn.approval(spec, input, context),
    ),
  };
}

class Turn {
  #session;
  #specs;
  #options;
  #places;
  /** @type {Promise<unknown>} */
  #order = Promise.resolve();

  /** @param {Session} session @param {ToolSpec[]} specs @param {ScopeOptions} options */
  constructor(session, specs, options) {
    this.#session = session;
    this.#specs = new Map(specs.map((spec) => [spec.name, spec]));
    this.#options = options;
    this.#places = new Places(options.messages);
  }

  /**
   * The SDK asks while the response is still streaming, and may yet drop the call. So this can park, but not start it.
   * @param {ToolSpec} spec @param {unknown} input @param {CallContext} context
   * @returns {Promise<"user-approval" | "not-applicable">}
   */
  async approval(spec, input, { toolCallId: id, messages }) {
    if (this.#approvedPlace(messages, id)) return "user-approval";
    const call = { spec, input, id, place: this.#places.add(messages, id) };
    // If the key function throws, `execute` deals with it.
    const key = await this.#key(call).catch(() => undefined);
    const options = key && { ...this.#callOptions(call), key, needsApproval: await this.#asks(call) };
    const parked = options && (await this.#session.park(spec.name, input, options));
    return parked ? "user-approval" : "not-applicable";
  }

  /** @param {ToolSpec} spec @param {unknown} input @param {CallContext} context */
  async execute(spec, input, { toolCallId: id, messages, abortSignal: signal }) {
    const { waitForApproval, onProgress, onResult, errors } = this.#options;
    const approved = this.#approvedPlace(messages, id);
    const call = { spec, input, id, place: approved ?? this.#places.take(messages, id) };
    // Calls that are sent at the same moment can overtake each other, so one is accepted before the next is sent.
    const accepted = this.#order.then(async () =>
      approved ? this.#answer(call, true, signal) : this.#send("submit", call, signal),
    );
    this.#order = accepted.catch(() => {});
    const until = waitForApproval ? "outcome" : "parked";
    const told = onProgress && ((/** @type {unknown} */ data) => notify(onProgress, data, id));
    const result = await accepted
      .then((first) => this.#session.follow(first, { until, onProgress: told, signal }))
      .catch((error) => {
        // The SDK shows the message to the model, which must not take it for a call that failed.
        throw error instanceof BusUnavailable ? new Error(NO_ANSWER, { cause: error }) : error;
      });
    notify(onResult, result, id);
    if (errors === "throw" && result.error && result.finished) throw new CallFailed(result);
    return result.forModel();
  }

  /**
   * The SDK does not tell a tool of a denial. Left parked, the call could still be approved elsewhere.
   * @param {ModelMessage[]} messages
   */
  async passOnDenials(messages) {
    for (const denial of answeredCalls(messages, [...this.#specs.keys()])) {
      const { toolName, input, toolCallId: id } = denial.call;
      const spec = this.#specs.get(toolName);
      if (denial.approved || !spec) continue;
      const result = await this.#answer({ spec, input, id, place: denial }, false, undefined, denial.reason);
      // Someone else approved it first, so the model must hear what came of it.
      if (result.error?.ran !== "no") messages = withoutDenial(messages, denial);
    }
    return messages;
  }

  /** @param {ModelMessage[]} messages @param {string} id */
  #approvedPlace(messages, id) {
    return answeredCalls(messages, [...this.#specs.keys()]).find((each) => each.approved && each.call.toolCallId === id);
  }

  /**
   * The transcript may come from a browser. A call in it that the bus never parked is cancelled, not run.
   * @param {Call} call @param {boolean} approved @param {AbortSignal} [signal] @param {string} [message]
   */
  async #answer(call, approved, signal, message) {
    const found = await this.#send("lookUp", call, signal);
    if (found.state !== "awaiting-approval") return found;
    if (found.approver === "principal") {
      return this.#session.decide(found.callId, approved, { message }).catch((error) => {
        // Another answer came first, and now the call waits for an operator.
        if (!(error instanceof ToolbusError && error.code === "forbidden")) throw error;
        return this.#session.wait(found.callId, { until: "accepted" });
      });
    }
    // Without a provenance it was met through a business id, and is not this turn's to cancel.
    return approved || !found.provenance ? found : this.#session.cancel(found.callId);
  }

  /** @param {Call} call */
  async #asks({ spec, input }) {
    try {
      return Boolean(await this.#options.needsApproval?.(spec, withDefaults(spec, input)));
    } catch {
      // The input has not been checked yet. The bus refuses a bad one, and a good one waits for a person.
      return true;
    }
  }

  /** @param {"submit" | "lookUp"} how @param {Call} call @param {AbortSignal} [signal] */
  async #send(how, call, signal) {
    const { spec, input } = call;
    const options = { ...this.#callOptions(call), needsApproval: await this.#asks(call), signal };
    return this.#key(call).then(
      (key) => this.#session[how](spec.name, input, { ...options, key }),
      async (error) => {
        // The key function need not cope with a bad input, which the bus words best. A good one must not run unkeyed.
        const probe = await this.#session.lookUp(spec.name, input, options);
        if (probe.state !== "cancelled" || probe.replayed) return probe;
        throw new Error("This call has not run: the app could not make its key.", { cause: error });
      },
    );
  }

  /** @param {Call} call */
  async #key({ spec, input, id, place }) {
    const { turn, key } = this.#options;
    const given = await key?.(spec, withDefaults(spec, input));
    return checkedText("A key", given ?? defaultKey(turn, place.step, place.position, id));
  }

  /** @param {Call} call */
  #callOptions({ id }) {
    const { model, timeout, startWithin, maxOutputBytes = 32 * 1024 } = this.#options;
    const source = typeof model === "object" ? { provider: model.provider, model: model.modelId } : { model };
    return { provenance: { ...source, toolCallId: id }, timeout, startWithin, maxOutputBytes };
  }
}

/**
 * The SDK would give the model a callback's error as the call's own, and the model would make the call again.
 * @template T @param {((value: T, id: string) => void) | undefined} callback @param {T} value @param {string} id
 */
async function notify(callback, value, id) {
  try {
    await callback?.(value, id);
  } catch (error) {
    console.error(error);
  }
}

/** The input with the defaults of its top-level parameters. @param {ToolSpec} spec @param {any} input */
function withDefaults(spec, input) {
  const parameters = Object.entries(spec.input_schema.properties ?? {}).filter(([, rule]) => rule.default !== undefined);
  return { ...Object.fromEntries(parameters.map(([name, rule]) => [name, rule.default])), ...input };
}
