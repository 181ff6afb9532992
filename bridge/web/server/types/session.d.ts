import { Result } from "./result.js";
export type SessionOptions = {
    principal: string;
    tools: readonly string[];
    claims?: Record<string, unknown>;
};
export type ToolSpec = {
    name: string;
    description: string;
    effect: "read" | "write" | "destructive";
    input_schema: Record<string, any>;
};
export type CallOptions = {
    /**
     * The same key and input give one run. Without one, each call is a new one.
     */
    key?: string | undefined;
    /**
     * Seconds from the start of an attempt. It can only shorten the tool's own.
     */
    timeout?: number | undefined;
    /**
     * Seconds that the call may wait in queue and lane.
     */
    startWithin?: number | undefined;
    maxOutputBytes?: number | undefined;
    /**
     * Ask for approval even if policy would allow the call.
     */
    needsApproval?: boolean | undefined;
    provenance?: {
        provider?: string | undefined;
        model?: string | undefined;
        toolCallId?: string;
    };
    /**
     * Leaves the call: a read or an unstarted call is dropped and frees its
     * key, and a write that has started goes on. To stop a call for good, use `cancel`.
     */
    signal?: AbortSignal | undefined;
};
export type WaitOptions = {
    /**
     * `parked` also returns when the call may have to wait long.
     */
    until?: "accepted" | "parked" | "outcome";
    onProgress?: ((data: unknown) => void) | undefined;
    /**
     * Ends the wait, and cancels nothing.
     */
    signal?: AbortSignal | undefined;
};
/** Made by `Bus.session`. It is cheap, and holds no state. */
export declare class Session {
    #private;
    id: string;
    principal: string;
    /** @type {string[]} */
    tools: string[];
    claims: Record<string, unknown>;
    /** @param {import("./link.js").Link} link @param {string} id @param {SessionOptions} options */
    constructor(link: import("./link.js").Link, id: string, { principal, tools, claims }: SessionOptions);
    /** @returns {Promise<ToolSpec[]>} The tools in scope, in its order. One that was never registered is left out. */
    definitions(): Promise<ToolSpec[]>;
    /**
     * Run a tool, and return when it has an outcome, is parked for approval, or is a flow that may wait long.
     * @param {string} tool @param {unknown} [input] @param {CallOptions & WaitOptions} [options]
     */
    call(tool: string, input?: unknown, options?: CallOptions & WaitOptions): Promise<Result>;
    /**
     * Like `call`, but return once the call is accepted or refused.
     * @param {string} tool @param {unknown} [input] @param {CallOptions} [options]
     */
    submit(tool: string, input?: unknown, options?: CallOptions): Promise<Result>;
    /**
     * The call that has this key or business id. If there is none, the key is recorded as cancelled. It starts nothing.
     * @param {string} tool @param {unknown} input @param {CallOptions} options
     */
    lookUp(tool: string, input: unknown, options: CallOptions): Promise<Result>;
    /**
     * Make the call only if it then waits for the principal's approval, and say whether it does. It starts nothing.
     * @param {string} tool @param {unknown} input @param {CallOptions} options
     */
    park(tool: string, input: unknown, options: CallOptions): Promise<boolean>;
    /**
     * Wait for a call that was just submitted. The signal leaves it, unless it is a replay.
     * @param {Result} first @param {WaitOptions} [options]
     */
    follow(first: Result, { until, ...options }?: WaitOptions): Promise<Result>;
    /** @param {string} callId @param {WaitOptions} [options] */
    wait(callId: string, { until, onProgress, signal }?: WaitOptions): Promise<Result>;
    /**
     * Answer as the end user, where policy lets the principal approve. An earlier decision wins.
     * @param {string} callId @param {boolean} approve
     * @param {{input?: Record<string, unknown> | undefined, message?: string | undefined}} [answer] With an approval,
     *   the whole input that the tool is to get instead. With a denial, what the model is told.
     */
    decide(callId: string, approve: boolean, { input, message }?: {
        input?: Record<string, unknown> | undefined;
        message?: string | undefined;
    }): Promise<Result>;
    /**
     * Give one of this principal's flows the value that it waits for, or will. The same `key` counts once.
     * @param {string} callId @param {string} name @param {unknown} [value] @param {{key?: string | undefined}} [options]
     */
    signal(callId: string, name: string, value?: unknown, { key }?: {
        key?: string | undefined;
    }): Promise<Result>;
    /** A running call that is not repeatable is only signalled, and ends with its real outcome. @param {string} callId */
    cancel(callId: string): Promise<Result>;
}
/**
 * @param {import("./link.js").Link} link @param {{call_id: string, name: string, principal?: string}} target
 * @param {unknown} value @param {string | undefined} key
 */
export declare function sendSignal(link: import("./link.js").Link, target: {
    call_id: string;
    name: string;
    principal?: string;
}, value: unknown, key: string | undefined): Promise<Result>;
