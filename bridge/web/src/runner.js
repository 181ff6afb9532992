import { backOff } from "./connection.js";
import { ToolError } from "./failure.js";
import { Recent } from "./memory.js";
import { randomId } from "./names.js";

/** @import { Call } from "./calls.js" */
/** @import { Connection } from "./connection.js" */

/**
 * @typedef {{ type: "returned", output: unknown } | { type: "declined", code: string, message: string }
 *   | { type: "threw", detail: string } | { type: "left" }} Ending
 * @typedef {(input: unknown, context: import("./tool.js").ToolContext) => Promise<unknown>} Handler
 */

// About ten minutes, for which the bridge still takes the answer of a tab that was offline.
const MAX_TRIES = 270;

/** Claims the calls that run in a browser, keeps them while their tools run, and answers. */
export class Runner {
  /** Calls that were running when last heard of. `fresh` says that this tab has not tried for it since. */
  #offers = /** @type {Map<string, { call: Call, fresh: boolean }>} */ (new Map());
  /** @type {Set<string>} */
  #busy = new Set();
  /** @type {Map<string, { claim: string, abort: AbortController }>} */
  #held = new Map();
  /** A call whose answer was lost with a bridge is offered again, and gets the same answer without a second run. */
  #unsent = /** @type {Recent<Ending>} */ (new Recent(256));
  #beating = false;
  #connection;
  #signal;
  #host;

  /**
   * @param {Connection} connection
   * @param {AbortSignal} signal
   * @param {{ handlerOf: (call: Call) => Handler | undefined, hear: (call: Call) => void, report: (error: unknown) => void }} host
   */
  constructor(connection, signal, host) {
    this.#connection = connection;
    this.#signal = signal;
    this.#host = host;
    globalThis.addEventListener?.("pagehide", () => this.#leave(), { signal });
    signal.addEventListener("abort", () => this.#leave());
  }

  /** @param {Call} call News from the event stream. */
  notice(call) {
    if (call.runs !== "browser") return;
    if (call.state === "running") this.#offers.set(call.id, { call, fresh: true });
    else {
      this.#offers.delete(call.id);
      if (call.state !== "queued") this.#held.get(call.id)?.abort.abort();
    }
    this.takeOffers();
  }

  /** Also called when a component is mounted, since a call may have been waiting for it. */
  takeOffers() {
    for (const [id, offer] of this.#offers) {
      if (!offer.fresh || this.#busy.has(id) || this.#signal.aborted || !this.#host.handlerOf(offer.call)) continue;
      offer.fresh = false;
      this.#busy.add(id);
      this.#take(offer.call)
        .catch((error) => {
          const expected = error instanceof ToolError && ["not-offered", "claim-lost"].includes(error.code);
          if (!expected && !this.#signal.aborted) this.#host.report(error);
        })
        .finally(() => {
          this.#held.delete(id);
          this.#busy.delete(id);
          this.takeOffers();
        });
    }
  }

  /** @param {Call} call */
  async #take(call) {
    const [claim, abort, handler] = [randomId(), new AbortController(), this.#host.handlerOf(call)];
    const job = await this.#post(`calls/${call.id}/claim`, { claim });
    this.#held.set(call.id, { claim, abort });
    if (this.#signal.aborted || !handler) return this.#leave();
    this.#beat();
    const context = { callId: call.id, attempt: job.attempt, signal: abort.signal };
    const ending = this.#unsent.get(call.id) ?? (await this.#run(handler, job.input, context));
    if (ending.type === "returned" || !abort.signal.aborted) this.#unsent.set(call.id, ending);
    const answer = (/** @type {Ending} */ ending) => this.#post(`calls/${call.id}/answer`, { claim, ending });
    const answered = await answer(ending).catch((error) => {
      if (!["too-large", "bad-request"].includes(error.code)) throw error;
      return answer({ type: "threw", detail: `The bridge did not take the output: ${error.message}` });
    });
    this.#host.hear(answered);
  }

  /**
   * @param {Handler} handler
   * @param {unknown} input
   * @param {import("./tool.js").ToolContext} context
   * @returns {Promise<Ending>}
   */
  async #run(handler, input, context) {
    try {
      return { type: "returned", output: JSON.parse(JSON.stringify((await handler(input, context)) ?? null, finite)) };
    } catch (error) {
      if (error instanceof ToolError) {
        if (error.cause) this.#host.report(error);
        return { type: "declined", code: error.code, message: clip(error.message, 2000) };
      }
      // It stopped midway, so nobody knows how far it got.
      if (context.signal.aborted) return { type: "left" };
      this.#host.report(error);
      return { type: "threw", detail: clip(error instanceof Error ? `${error}\n${error.stack}` : String(error), 4000) };
    }
  }

  /**
   * @param {string} path
   * @param {unknown} body
   */
  #post(path, body) {
    return this.#connection.insist(path, body, MAX_TRIES, { until: this.#signal });
  }

  /** The bridge holds each answer back for a moment, so this needs no timer, which a hidden tab would slow down. */
  async #beat() {
    if (this.#beating) return;
    this.#beating = true;
    while (this.#held.size && !this.#signal.aborted) {
      const held = new Map(this.#held);
      const claims = Object.fromEntries(Array.from(held, ([id, { claim }]) => [id, claim]));
      try {
        const { stop } = await this.#connection.ask("POST", "heartbeat", { claims }, { signal: this.#signal });
        for (const id of stop) held.get(id)?.abort.abort();
      } catch {
        // The event stream reports a bridge that is away.
        await backOff(1, this.#signal);
      }
    }
    this.#beating = false;
  }

  /** Only saves the others the wait for the lease, so it does not matter if it fails. */
  #leave() {
    for (const [id, { claim, abort }] of this.#held) {
      const ending = this.#unsent.get(id) ?? { type: "left" };
      this.#connection.ask("POST", `calls/${id}/answer`, { claim, ending }, { keepalive: true }).catch(() => {});
      abort.abort();
    }
    this.#held.clear();
  }
}

/**
 * JSON would turn these into `null`.
 * @param {string} _key
 * @param {unknown} value
 */
function finite(_key, value) {
  if (typeof value === "number" && !Number.isFinite(value)) throw new TypeError(`${value} is not a JSON number.`);
  return value;
}

/**
 * @param {string} text
 * @param {number} length
 */
function clip(text, length) {
  // Through UTF-8, so that no half of a surrogate pair is left.
  return new TextDecoder().decode(new TextEncoder().encode(text.slice(0, length)));
}
