import { BusUnavailable, ToolbusError } from "./errors.js";
import { MAX_TEXT, checkedText, wellFormed } from "./keys.js";
import { newId } from "./link.js";
import { Result } from "./result.js";

/**
 * @typedef {{principal: string, tools: readonly string[], claims?: Record<string, unknown>}} SessionOptions
 *
 * @typedef {object} ToolSpec
 * @property {string} name
 * @property {string} description
 * @property {"read" | "write" | "destructive"} effect
 * @property {Record<string, any>} input_schema
 *
 * @typedef {object} CallOptions
 * @property {string | undefined} [key] The same key and input give one run. Without one, each call is a new one.
 * @property {number | undefined} [timeout] Seconds from the start of an attempt. It can only shorten the tool's own.
 * @property {number | undefined} [startWithin] Seconds that the call may wait in queue and lane.
 * @property {number | undefined} [maxOutputBytes]
 * @property {boolean | undefined} [needsApproval] Ask for approval even if policy would allow the call.
 * @property {{provider?: string | undefined, model?: string | undefined, toolCallId?: string}} [provenance]
 * @property {AbortSignal | undefined} [signal] Leaves the call: a read or an unstarted call is dropped and frees its
 *   key, and a write that has started goes on. To stop a call for good, use `cancel`.
 *
 * @typedef {object} WaitOptions
 * @property {"accepted" | "parked" | "outcome"} [until] `parked` also returns when the call may have to wait long.
 * @property {((data: unknown) => void) | undefined} [onProgress]
 * @property {AbortSignal | undefined} [signal] Ends the wait, and cancels nothing.
 */

const TOOL_NAME = /^[A-Za-z_][A-Za-z0-9_-]{0,62}$/;
// The most that any router can be set to take.
const SENDABLE_BYTES = 768 * 1024;
const SENDABLE_DEPTH = 100;
const MAX_MESSAGE = 1000;

/** Made by `Bus.session`. It is cheap, and holds no state. */
export class Session {
  #link;

  /** @param {import("./link.js").Link} link @param {string} id @param {SessionOptions} options */
  constructor(link, id, { principal, tools, claims = {} }) {
    if (!Array.isArray(tools) || !tools.every((name) => typeof name === "string" && TOOL_NAME.test(name))) {
      throw new TypeError("tools must be a list of tool names.");
    }
    this.#link = link;
    this.id = checkedText("A session id", id);
    this.principal = checkedText("A principal", principal);
    /** @type {string[]} */
    this.tools = [...new Set(tools)];
    this.claims = claims;
  }

  /** @returns {Promise<ToolSpec[]>} The tools in scope, in its order. One that was never registered is left out. */
  async definitions() {
    /** @type {Map<string, ToolSpec>} */
    const found = new Map();
    for (let more = true, after = ""; more; ) {
      const page = await this.#link.ask({ type: "ListTools", names: this.tools, after }, "ToolPage");
      for (const { spec } of page.tools) found.set((after = spec.name), spec);
      more = page.more;
    }
    return this.tools.flatMap((name) => found.get(name) ?? []);
  }

  /**
   * Run a tool, and return when it has an outcome, is parked for approval, or is a flow that may wait long.
   * @param {string} tool @param {unknown} [input] @param {CallOptions & WaitOptions} [options]
   */
  async call(tool, input, options = {}) {
    return this.follow(await this.submit(tool, input, options), options);
  }

  /**
   * Like `call`, but return once the call is accepted or refused.
   * @param {string} tool @param {unknown} [input] @param {CallOptions} [options]
   */
  async submit(tool, input = {}, options = {}) {
    return new Result(await this.#offer(tool, input, options, "accept"));
  }

  /**
   * The call that has this key or business id. If there is none, the key is recorded as cancelled. It starts nothing.
   * @param {string} tool @param {unknown} input @param {CallOptions} options
   */
  async lookUp(tool, input, options) {
    return new Result(await this.#offer(tool, input, options, "cancel"));
  }

  /**
   * Make the call only if it then waits for the principal's approval, and say whether it does. It starts nothing.
   * @param {string} tool @param {unknown} input @param {CallOptions} options
   */
  async park(tool, input, options) {
    const { state, approver } = await this.#offer(tool, input, options, "ask");
    return state === "awaiting-approval" && approver === "principal";
  }

  /** @param {string} tool @param {unknown} input @param {CallOptions} options @param {"accept" | "ask" | "cancel"} ifNew */
  async #offer(tool, input, options, ifNew) {
    const { signal, provenance } = options;
    signal?.throwIfAborted();
    const requestId = newId();
    const key = checkedText("A key", options.key ?? requestId);
    const identity = { request_id: requestId, principal: this.principal, session: this.id, tool: fit(tool) ?? "", key };
    const request = {
      type: "CallRequest",
      ...identity,
      ...sendable(input),
      scope: this.tools,
      claims: this.claims,
      provenance: provenance && {
        provider: fit(provenance.provider),
        model: fit(provenance.model),
        tool_call_id: fit(provenance.toolCallId),
      },
      needs_approval: options.needsApproval,
      if_new: ifNew,
      timeout: options.timeout,
      start_within: options.startWithin,
      max_output_bytes: options.maxOutputBytes,
      until: "accepted",
    };
    try {
      return await this.#link.converse("call", {
        message: (send) => ({ ...request, send }),
        // A refusal of the first copy says nothing about a later one, which may yet be accepted.
        isLast: ({ type, provisional }, send) => type === "Done" || (type === "CallResult" && !(provisional && send > 1)),
        signal,
        key,
      });
    } catch (error) {
      if (signal?.aborted) await tell(this.#link.ask({ type: "Abandon", ...identity }, "Done"));
      throw error;
    }
  }

  /**
   * Wait for a call that was just submitted. The signal leaves it, unless it is a replay.
   * @param {Result} first @param {WaitOptions} [options]
   */
  async follow(first, { until = "parked", ...options } = {}) {
    if (first.finished || (until === "parked" && first.state === "awaiting-approval")) return first;
    try {
      return Object.assign(await this.wait(first.callId, { until, ...options }), { replayed: first.replayed });
    } catch (error) {
      const leave = { type: "Cancel", call_id: first.callId, principal: this.principal, leaving: true };
      if (options.signal?.aborted && !first.replayed) await tell(this.#link.ask(leave));
      throw error instanceof BusUnavailable ? new BusUnavailable(error.seconds, first.key) : error;
    }
  }

  /** @param {string} callId @param {WaitOptions} [options] */
  async wait(callId, { until = "outcome", onProgress, signal } = {}) {
    const wait = { type: "Wait", call_id: callId, principal: this.principal, until, progress: Boolean(onProgress) };
    const answer = await this.#link.converse("request", {
      message: () => wait,
      isLast(answer) {
        if (answer.type === "Progress") onProgress?.(answer.data);
        return answer.type === "CallResult";
      },
      signal,
    });
    return new Result(answer);
  }

  /**
   * Answer as the end user, where policy lets the principal approve. An earlier decision wins.
   * @param {string} callId @param {boolean} approve
   * @param {{input?: Record<string, unknown> | undefined, message?: string | undefined}} [answer] With an approval,
   *   the whole input that the tool is to get instead. With a denial, what the model is told.
   */
  async decide(callId, approve, { input, message } = {}) {
    const { principal } = this;
    const { unsendable } = input === undefined ? {} : sendable(input);
    if (unsendable) throw new TypeError(unsendable);
    const answer = approve ? { input } : { message: message && wellFormed(message.slice(0, MAX_MESSAGE)) };
    const request = { type: "Decide", request_id: newId(), call_id: callId, principal, approve, by: principal };
    try {
      return new Result(await this.#link.ask({ ...request, ...answer }));
    } catch (error) {
      if (!(error instanceof ToolbusError && error.code === "already-decided")) throw error;
      return this.wait(callId, { until: "accepted" });
    }
  }

  /**
   * Give one of this principal's flows the value that it waits for, or will. The same `key` counts once.
   * @param {string} callId @param {string} name @param {unknown} [value] @param {{key?: string | undefined}} [options]
   */
  signal(callId, name, value = null, { key } = {}) {
    return sendSignal(this.#link, { call_id: callId, principal: this.principal, name }, value, key);
  }

  /** A running call that is not repeatable is only signalled, and ends with its real outcome. @param {string} callId */
  async cancel(callId) {
    return new Result(await this.#link.ask({ type: "Cancel", call_id: callId, principal: this.principal }));
  }
}

/**
 * @param {import("./link.js").Link} link @param {{call_id: string, name: string, principal?: string}} target
 * @param {unknown} value @param {string | undefined} key
 */
export async function sendSignal(link, target, value, key) {
  const { unsendable } = sendable(value);
  if (unsendable) throw new TypeError(unsendable);
  return new Result(await link.ask({ type: "Signal", ...target, value, key: checkedText("A key", key ?? newId()) }));
}

/** It goes on after the aborted caller has left, should the bus be away. @param {Promise<unknown>} request */
function tell(request) {
  return Promise.race([request.catch(() => {}), new Promise((resolve) => setTimeout(resolve, 500).unref())]);
}

/** @param {string | undefined} text */
function fit(text) {
  return text ? wellFormed(text.slice(0, MAX_TEXT)) : undefined;
}

/** The input, or why it is left out. The bus then logs the refusal. @param {unknown} input */
function sendable(input) {
  if (deeperThan(input, SENDABLE_DEPTH)) return { unsendable: "The input is nested too deeply.", too_large: true };
  let finite = true;
  const text = JSON.stringify(input, (_, value) => {
    finite &&= typeof value !== "number" || Number.isFinite(value);
    return value;
  });
  // JSON.stringify would turn it into null.
  if (!finite) return { unsendable: "NaN and Infinity are not JSON numbers." };
  const size = Buffer.byteLength(text);
  if (size > SENDABLE_BYTES) return { unsendable: `The input has ${size} bytes, which is over the limit.`, too_large: true };
  return { input };
}

/** @param {unknown} value @param {number} levels @returns {boolean} */
function deeperThan(value, levels) {
  if (typeof value !== "object" || value === null) return false;
  return levels === 0 || Object.values(value).some((inner) => deeperThan(inner, levels - 1));
}
