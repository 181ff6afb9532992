export type State = "awaiting-approval" | "queued" | "running" | "waiting" | "paused" | "succeeded" | "failed" | "denied" | "cancelled" | "unknown";
export type Failure = {
    code: string;
    message: string;
    retryable: boolean;
    ran: "no" | "yes" | "maybe";
    limit?: string;
    retry_after?: number;
};
export type WaitingFor = {
    kind: "signal" | "timer" | "approval" | "unknown" | "paused" | "call";
    /**
     * The call to signal or approve.
     */
    call_id: string;
    /**
     * Of the signal, or of the child's tool.
     */
    name?: string;
    prompt?: string;
    /**
     * Of the signal's value.
     */
    schema?: Record<string, any>;
    /**
     * When the timer or the wait ends, in seconds since 1970.
     */
    until?: number;
    approver?: "operator" | "principal";
};
/** Where a call stands. A failure is a result too. */
export declare class Result {
    #private;
    /** @type {string} */
    callId: string;
    /** @type {string} */
    tool: string;
    /** @type {string} */
    key: string;
    /** @type {State} */
    state: State;
    /** @type {unknown} */
    output: unknown;
    /** @type {Failure | null} */
    error: Failure | null;
    /** An earlier request with this key or business id made the call. */
    replayed: boolean;
    /** @type {{provider?: string, model?: string, tool_call_id?: string} | null} Hidden from a caller who met the call through a business id. */
    provenance: {
        provider?: string;
        model?: string;
        tool_call_id?: string;
    } | null;
    /** @type {"operator" | "principal" | null} Who may answer, while the state is `awaiting-approval`. */
    approver: "operator" | "principal" | null;
    /** @type {string[]} While the state is `awaiting-approval`: the names of the limits that the call would pass. */
    parkedBy: string[];
    /** @type {string} While the state is `awaiting-approval`: the message of the policy rule that asks. */
    approvalMessage: string;
    /** @type {Record<string, unknown> | null} What the tool gets, if an approver changed the input. */
    editedInput: Record<string, unknown> | null;
    /** @type {WaitingFor[]} While a flow is `waiting`: each thing that it waits for. */
    waitingFor: WaitingFor[];
    /** @param {import("./link.js").Message} sent A `CallResult`. */
    constructor(sent: import("./link.js").Message);
    get ok(): boolean;
    /** It has an outcome, which may be `unknown`. */
    get finished(): boolean;
    /** The output. Throws CallFailed unless the call has succeeded. */
    unwrap(): unknown;
    /** @returns {unknown} What may enter a transcript: the output or its projection, else the state and safe error. */
    forModel(): unknown;
}
