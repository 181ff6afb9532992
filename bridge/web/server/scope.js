/** The tool scope for AI SDK 7: what a model may call in one turn. */

import { jsonSchema } from "ai";

import { CallFailed } from "./errors.js";
import { checkedText, defaultKey } from "./keys.js";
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
 * @property {boolean} [askBeforeDestructive] False leaves destructive tools to `needsApproval` and policy.
 * @property {boolean} [waitForApproval] Wait for an operator, instead of telling the model that the call is parked.
 * @property {"return" | "throw"} [errors]
 * @property {number} [timeout] Seconds.
 * @property {number} [startWithin] Seconds.
 * @property {number} [maxOutputBytes] By default 32 KiB.
 * @property {(result: Result, toolCallId: string) => void} [onResult] The model gets only `result.forModel()`.
 * @property {(data: unknown, toolCallId: string) => void} [onProgress]
 */

// Providers refuse a whole request if one tool has any of these at its schema's root.
const NOT_AT_THE_ROOT = ["allOf", "anyOf", "oneOf", "not", "enum", "const"];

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
  #places = new Places();
  /** @type {Promise<unknown>} */
  #order = Promise.resolve();

  /** @param {Session} session @param {ToolSpec[]} specs @param {ScopeOptions} options */
  constructor(session, specs, options) {
    this.#session = session;
    this.#specs = new Map(specs.map((spec) => [spec.name, spec]));
    this.#options = options;
  }

  /**
   * The SDK asks while the response is still streaming, and may yet drop the call. So this can park, but not start it.
   * @param {ToolSpec} spec @param {unknown} input @param {CallContext} context
   * @returns {Promise<"user-approval" | "not-applicable">}
   */
  async approval(spec, input, { toolCallId: id, messages }) {
    if (this.#approvedPlace(messages, id)) return "user-approval";
    const call = { spec, input, id, place: this.#places.add(messages, id) };
    if (!(await this.#asks(call))) return "not-applicable";
    const { state, approver } = await this.#submit(call, true);
    return state === "awaiting-approval" && approver === "principal" ? "user-approval" : "not-applicable";
  }

  /** @param {ToolSpec} spec @param {unknown} input @param {CallContext} context */
  async execute(spec, input, { toolCallId: id, messages, abortSignal: signal }) {
    const { waitForApproval, onProgress, onResult, errors } = this.#options;
    const approved = this.#approvedPlace(messages, id);
    const call = { spec, input, id, place: approved ?? this.#places.take(messages, id) };
    // Calls that are sent at the same moment can overtake each other, so one is accepted before the next is sent.
    const accepted = this.#order.then(async () =>
      approved ? this.#answer(call, true, signal) : this.#submit(call, await this.#asks(call), signal),
    );
    this.#order = accepted.catch(() => {});
    const result = await this.#session.follow(await accepted, {
      until: waitForApproval ? "outcome" : "parked",
      onProgress: onProgress && ((data) => onProgress(data, id)),
      signal,
    });
    onResult?.(result, id);
    if (errors === "throw" && result.error) throw new CallFailed(result);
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
      const result = await this.#answer({ spec, input, id, place: denial }, false);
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
   * @param {Call} call @param {boolean} approved @param {AbortSignal} [signal]
   */
  async #answer(call, approved, signal) {
    const found = await this.#submit(call, true, signal);
    if (found.finished || (found.replayed && found.state !== "awaiting-approval")) return found;
    if (found.replayed && found.approver === "principal") return this.#session.decide(found.callId, approved);
    return found.replayed && approved ? found : this.#session.cancel(found.callId);
  }

  /** @param {Call} call */
  async #asks({ spec, input }) {
    const { needsApproval, askBeforeDestructive = true } = this.#options;
    if (askBeforeDestructive && spec.effect === "destructive") return true;
    try {
      return Boolean(await needsApproval?.(spec, withDefaults(spec, input)));
    } catch {
      // The input has not been checked yet. The bus refuses a bad one, and a good one waits for a person.
      return true;
    }
  }

  /** @param {Call} call @param {boolean} needsApproval @param {AbortSignal} [signal] */
  async #submit({ spec, input, id, place }, needsApproval, signal) {
    const { turn, key, model, timeout, startWithin, maxOutputBytes = 32 * 1024 } = this.#options;
    const source = typeof model === "object" ? { provider: model.provider, model: model.modelId } : { model };
    return this.#session.submit(spec.name, input, {
      key: (await key?.(spec, withDefaults(spec, input))) ?? defaultKey(turn, place.step, place.position, id),
      provenance: { ...source, toolCallId: id },
      needsApproval,
      timeout,
      startWithin,
      maxOutputBytes,
      signal,
    });
  }
}

/** The input with the defaults of its top-level parameters. @param {ToolSpec} spec @param {any} input */
function withDefaults(spec, input) {
  const parameters = Object.entries(spec.input_schema.properties ?? {}).filter(([, rule]) => rule.default !== undefined);
  return { ...Object.fromEntries(parameters.map(([name, rule]) => [name, rule.default])), ...input };
}

/** The bus still checks each call against the whole schema. @param {Record<string, any>} schema */
function offeredSchema(schema) {
  const rules = Object.entries(schema);
  const moved = rules.filter(([name]) => NOT_AT_THE_ROOT.includes(name));
  const offered = { properties: {}, ...Object.fromEntries(rules.filter((rule) => !moved.includes(rule))) };
  if (!moved.length) return offered;
  const note = `The input must also match: ${JSON.stringify(Object.fromEntries(moved))}`;
  return { ...offered, description: `${schema.description ?? ""} ${note}`.trim() };
}
