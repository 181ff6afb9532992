import { CallFailed } from "./errors.js";

/**
 * @typedef {"awaiting-approval" | "queued" | "running" | "waiting" | "paused" | "succeeded" | "failed" | "denied" | "cancelled" | "unknown"} State
 * @typedef {{code: string, message: string, retryable: boolean, ran: "no" | "yes" | "maybe", limit?: string, retry_after?: number}} Failure
 *
 * @typedef {object} WaitingFor One thing that a flow waits for.
 * @property {"signal" | "timer" | "approval" | "unknown" | "paused" | "call"} kind
 * @property {string} call_id The call to signal or approve.
 * @property {string} [name] Of the signal, or of the child's tool.
 * @property {string} [prompt]
 * @property {Record<string, any>} [schema] Of the signal's value.
 * @property {number} [until] When the timer or the wait ends, in seconds since 1970.
 * @property {"operator" | "principal"} [approver]
 */

/** @type {Partial<Record<State, string>>} */
const UNFINISHED = {
  "awaiting-approval": "This call waits for a person's approval and has not run. Do not call it again.",
  queued: "This call was accepted and has not started yet. Do not call it again.",
  running: "This call is still running. Do not call it again.",
  waiting: "This work has begun and goes on by itself. It is waiting for {}. Do not call it again.",
  paused: "This work has begun, and is paused until an operator has looked at it. Do not call it again.",
};
const WAITS_FOR = {
  signal: "an answer",
  timer: "a set time",
  approval: "a person's approval",
  unknown: "an operator",
  paused: "an operator",
  call: "one of its steps",
};
const MAY_HAVE_HAPPENED = "Its effect may have happened, and must not be repeated. Do not try again; tell the user.";
const EDITED = "An approver changed the input. This call has edited_input, and not the input that you sent.";

/** Where a call stands. A failure is a result too. */
export class Result {
  #sent;

  /** @param {import("./link.js").Message} sent A `CallResult`. */
  constructor(sent) {
    this.#sent = sent;
    /** @type {string} */
    this.callId = sent.call_id;
    /** @type {string} */
    this.tool = sent.tool;
    /** @type {string} */
    this.key = sent.key;
    /** @type {State} */
    this.state = sent.state;
    /** @type {unknown} */
    this.output = sent.output ?? null;
    /** @type {Failure | null} */
    this.error = sent.error ?? null;
    /** An earlier request with this key or business id made the call. */
    this.replayed = Boolean(sent.replayed);
    /** @type {{provider?: string, model?: string, tool_call_id?: string} | null} Hidden from a caller who met the call through a business id. */
    this.provenance = sent.provenance ?? null;
    /** @type {"operator" | "principal" | null} Who may answer, while the state is `awaiting-approval`. */
    this.approver = sent.approver ?? null;
    /** @type {string[]} While the state is `awaiting-approval`: the names of the limits that the call would pass. */
    this.parkedBy = sent.parked_by ?? [];
    /** @type {string} While the state is `awaiting-approval`: the message of the policy rule that asks. */
    this.approvalMessage = sent.approval_message ?? "";
    /** @type {Record<string, unknown> | null} What the tool gets, if an approver changed the input. */
    this.editedInput = sent.edited_input ?? null;
    /** @type {WaitingFor[]} While a flow is `waiting`: each thing that it waits for. */
    this.waitingFor = sent.waiting_for ?? [];
  }

  get ok() {
    return this.state === "succeeded";
  }

  /** It has an outcome, which may be `unknown`. */
  get finished() {
    return !(this.state in UNFINISHED);
  }

  /** The output. Throws CallFailed unless the call has succeeded. */
  unwrap() {
    if (!this.ok) throw new CallFailed(this);
    return this.output;
  }

  /** @returns {unknown} What may enter a transcript: the output or its projection, else the state and safe error. */
  forModel() {
    const { state, error } = this;
    const edit = this.editedInput && { note: EDITED, edited_input: this.editedInput };
    if (this.ok) {
      const output = this.#sent.projected ? (this.#sent.model_output ?? null) : this.output;
      return edit ? { status: state, output, ...edit } : output;
    }
    if (!error || !this.finished) {
      const reasons = [...new Set(this.waitingFor.map(({ kind }) => WAITS_FOR[kind]))].join(" and ");
      const said = UNFINISHED[state]?.replace("{}", reasons || WAITS_FOR.call);
      return { status: state, message: `${said} ${this.approvalMessage}`.trimEnd(), ...edit };
    }
    const { code, retryable, ran, retry_after } = error;
    const risky = state === "unknown" || this.#sent.effect_possible;
    const message = risky ? `${error.message} ${MAY_HAVE_HAPPENED}` : error.message;
    const pause = retry_after === undefined ? {} : { retry_after };
    return { status: state, error: { code, message, retryable, ran, ...pause }, ...edit };
  }
}
