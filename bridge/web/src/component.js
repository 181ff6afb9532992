import { redact } from "./failure.js";
import { canonical } from "./memory.js";
import { present } from "./tool.js";

/** @import { Failure } from "./failure.js" */
/** @import { ComponentTool } from "./tool.js" */

/** @typedef {{ approver: "principal" | "operator", input: unknown, message?: string }} Approval */
/** @typedef {{ state: "waiting" | "paused", waitingFor: import("./calls.js").Waiting[] }} HeldUp */

/**
 * What a component shows. While it is loading or has failed, `props` are still those of the last success.
 * @template [Props=any]
 * @typedef {Readonly<
 *   | { status: "idle", props?: undefined, callId?: undefined, error?: undefined, approval?: undefined, flow?: undefined }
 *   | { status: "loading", props?: Props, callId: string, error?: undefined, approval?: Approval, flow?: HeldUp }
 *   | { status: "success", props: Props, callId: string, error?: undefined, approval?: undefined, flow?: undefined }
 *   | { status: "empty", props: Props, callId: string, error?: undefined, approval?: undefined, flow?: undefined }
 *   | { status: "failure", props?: Props, callId: string, error: Failure, approval?: undefined, flow?: undefined }
 * >} Snapshot
 */

/**
 * What `useSyncExternalStore` takes. Both functions are stable, and so is a snapshot until it changes.
 * @template [Props=any]
 * @typedef {{ subscribe: (listener: () => void) => () => void, getSnapshot: () => Snapshot<Props> }} Store
 */

/**
 * News of a call. Of two updates the one with the higher `order` stands, and within a call the higher `rank`.
 * @typedef {object} Update
 * @property {string} callId
 * @property {number} order
 * @property {number} rank
 * @property {string} tool
 * @property {Approval} [approval]
 * @property {HeldUp} [flow]
 * @property {Failure} [error]
 * @property {{ output: unknown }} [done]
 * @property {{ props: unknown, empty: boolean }} [shown] The output as props, if that is known already.
 */

/** A part of a transcript is only a hint: the bus has the last word, and may still settle an `unknown` call. */
export const Rank = { hinted: 0, underWay: 1, hintedFailure: 2, unknown: 3, final: 4 };

/** The state of one component. It outlives a mount, so that a component that comes back shows what it showed. */
export class Component {
  /** @type {Record<string, ComponentTool> | undefined} */
  tools;
  /** @type {Snapshot} */
  #snapshot = Object.freeze({ status: "idle" });
  /** @type {Set<() => void>} */
  #listeners = new Set();
  /** @type {Update | undefined} */
  #latest;
  /** @type {Update | undefined} */
  #latestSuccess;
  /** @type {Update | undefined} */
  #published;
  /** @type {{ of: Update, props: unknown, empty: boolean, error?: Failure } | undefined} */
  #mapped;
  #queue = Promise.resolve();
  #report;

  /** @type {Store} */
  store = Object.freeze({
    subscribe: (listener) => {
      const own = () => listener();
      this.#listeners.add(own);
      return () => void this.#listeners.delete(own);
    },
    getSnapshot: () => this.#snapshot,
  });

  /** @param {(error: unknown) => void} report */
  constructor(report) {
    this.#report = report;
  }

  /** @param {string} key */
  tool(key) {
    return this.tools && Object.hasOwn(this.tools, key) ? this.tools[key] : undefined;
  }

  /**
   * Whether this call is the newest, and its outcome is still to be learned.
   * @param {string} callId
   */
  awaits(callId) {
    return this.#latest?.callId === callId && this.#latest.rank < Rank.unknown;
  }

  /**
   * Whether this call is the newest, and known only from a transcript.
   * @param {string} callId
   */
  hasOnlyHint(callId) {
    return this.#latest?.callId === callId && isHint(this.#latest);
  }

  /** @param {Update} update */
  apply(update) {
    const latest = this.#latest;
    if (!latest || update.order > latest.order || (update.order === latest.order && advances(update, latest))) {
      this.#latest = update;
      if (update.done) this.#latestSuccess = update;
    } else if (update.done && update.order < latest.order && isHint(latest) && !this.#latestSuccess) {
      // After a reload, a transcript's hint of a newer call may come before the success that the page showed.
      this.#latestSuccess = update;
    }
    return this.refresh();
  }

  /** Forget every call. */
  clear() {
    this.#latest = this.#latestSuccess = this.#published = this.#mapped = undefined;
    this.#snapshot = Object.freeze({ status: "idle" });
    this.#tell();
  }

  /** Resolves once the snapshot is up to date. An update with no output to check is published at once. */
  refresh() {
    if (this.#mapped?.of === this.#latestSuccess) this.#publish();
    else {
      if (!this.#latest?.done) this.#publish();
      this.#queue = this.#queue.then(() => this.#map());
    }
    return this.#queue;
  }

  async #map() {
    const of = this.#latestSuccess;
    const tool = of && this.tool(of.tool);
    if (!of || !tool || this.#mapped?.of === of) return;
    try {
      this.#mapped = { of, ...(of.shown ?? (await present(tool, of.done?.output))) };
    } catch (error) {
      this.#report(error);
      this.#mapped = { of, props: this.#mapped?.props, empty: false, error: redact(error) };
    }
    this.#published = undefined;
    this.#publish();
  }

  #publish() {
    const [latest, mapped] = [this.#latest, this.#mapped];
    if (!latest || latest === this.#published || !this.tool(latest.tool)) return;
    if (latest.done && mapped?.of !== latest) return;
    this.#published = latest;
    const { callId, approval, flow } = latest;
    const [props, error] = [mapped?.props, latest.done ? mapped?.error : latest.error];
    if (error) this.#snapshot = Object.freeze({ status: "failure", callId, props, error });
    else if (latest.done) this.#snapshot = Object.freeze({ status: mapped?.empty ? "empty" : "success", callId, props });
    else this.#snapshot = Object.freeze({ status: "loading", callId, props, approval, ...(flow && { flow }) });
    this.#tell();
  }

  #tell() {
    for (const listener of [...this.#listeners]) {
      try {
        listener();
      } catch (error) {
        this.#report(error);
      }
    }
  }
}

/** @param {Update} update */
function isHint({ rank }) {
  return rank === Rank.hinted || rank === Rank.hintedFailure;
}

/**
 * @param {Update} update
 * @param {Update} latest
 */
function advances(update, latest) {
  // Replays through a business id can share an order. They come in the order of the transcript.
  if (update.callId !== latest.callId) return isHint(update);
  if (update.rank !== latest.rank) return update.rank > latest.rank;
  return update.rank <= Rank.underWay && canonical([update.approval, update.flow]) !== canonical([latest.approval, latest.flow]);
}
