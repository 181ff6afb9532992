/**
 * One thing that a flow waits for. If the user can answer it, `id` is for `approve`, `deny` or `reply`.
 * @typedef {object} Waiting
 * @property {"approval" | "question" | "signal" | "timer" | "operator" | "call"} kind
 * @property {string} [id]
 * @property {string} [name] The parked call's own tool, or the question's name.
 * @property {"principal" | "operator"} [approver]
 * @property {unknown} [input] The parked call's own input.
 * @property {string} [prompt]
 * @property {Record<string, unknown>} [schema] The JSON Schema of a question's answer.
 * @property {number} [until] When the wait ends, in seconds since 1970.
 */
export type Waiting = {
    kind: "approval" | "question" | "signal" | "timer" | "operator" | "call";
    id?: string;
    /**
     * The parked call's own tool, or the question's name.
     */
    name?: string;
    approver?: "principal" | "operator";
    /**
     * The parked call's own input.
     */
    input?: unknown;
    prompt?: string;
    /**
     * The JSON Schema of a question's answer.
     */
    schema?: Record<string, unknown>;
    /**
     * When the wait ends, in seconds since 1970.
     */
    until?: number;
};
export type Call = {
    id: string;
    name: string;
    order: number;
    state: "awaiting-approval" | "queued" | "running" | "waiting" | "paused" | "succeeded" | "failed" | "denied" | "cancelled" | "unknown";
    for_model: unknown;
    address?: import("./names.js").Address;
    runs?: "worker" | "browser";
    output?: unknown;
    /**
     * Why it did not succeed, or why a flow is paused.
     */
    error?: import("./failure.js").Failure;
    approver?: "principal" | "operator";
    /**
     * While it awaits approval.
     */
    input?: unknown;
    /**
     * The message of the policy rule that asks.
     */
    approval_message?: string;
    /**
     * What the tool gets, if an approver changed the input.
     */
    edited_input?: unknown;
    waiting_for?: Waiting[];
};
/**
 * Where a call stands, as the bridge tells it.
 * @typedef {object} Call
 * @property {string} id
 * @property {string} name
 * @property {number} order
 * @property {"awaiting-approval" | "queued" | "running" | "waiting" | "paused" | "succeeded" | "failed" | "denied" | "cancelled" | "unknown"} state
 * @property {unknown} for_model
 * @property {import("./names.js").Address} [address]
 * @property {"worker" | "browser"} [runs]
 * @property {unknown} [output]
 * @property {import("./failure.js").Failure} [error] Why it did not succeed, or why a flow is paused.
 * @property {"principal" | "operator"} [approver]
 * @property {unknown} [input] While it awaits approval.
 * @property {string} [approval_message] The message of the policy rule that asks.
 * @property {unknown} [edited_input] What the tool gets, if an approver changed the input.
 * @property {Waiting[]} [waiting_for]
 */
/** @param {Call} call */
export declare function isFinished({ state }: Call): boolean;
/**
 * The ids under which the user can answer for a call.
 * @param {Call} call
 */
export declare function promptsOf(call: Call): string[];
