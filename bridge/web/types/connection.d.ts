export type Call = {
    id: string;
    name: string;
    order: number;
    state: "awaiting-approval" | "queued" | "running" | "waiting" | "paused" | "succeeded" | "failed" | "denied" | "cancelled" | "unknown";
    for_model: unknown;
    address?: import("./names.js").Address;
    runs?: "worker" | "browser";
    output?: unknown;
    error?: import("./failure.js").Failure;
    approver?: "principal" | "operator";
    input?: unknown;
};
export type BridgeOptions = {
    /**
     * Where the bridge is served or mounted.
     */
    url: string | URL;
    /**
     * A function is asked again when a token nears its end.
     */
    token: string | (() => string | Promise<string>);
    fetch?: typeof fetch;
};
/** @param {unknown} error */
export declare function mayPass(error: unknown): boolean;
/**
 * @param {number} tries
 * @param {AbortSignal} [signal]
 * @returns {Promise<void>}
 */
export declare function backOff(tries: number, signal?: AbortSignal): Promise<void>;
/** HTTP to a bridge. The token travels only in a header, which is why events are read without `EventSource`. */
export declare class Connection {
    #private;
    /** @param {BridgeOptions} options */
    constructor(options: BridgeOptions);
    /** @param {string} path */
    url(path: string): string;
    /**
     * Like `fetch`, with the token. A refused token is renewed once.
     * @param {RequestInfo | URL} url
     * @param {RequestInit} [init]
     */
    fetch: (url: RequestInfo | URL, init?: RequestInit) => Promise<Response>;
    /**
     * @param {"GET" | "POST"} method
     * @param {string} path
     * @param {unknown} [body]
     * @param {RequestInit} [init]
     * @returns {Promise<any>}
     */
    ask(method: "GET" | "POST", path: string, body?: unknown, init?: RequestInit): Promise<any>;
    /**
     * Post what is safe to send twice, and again after a failure that may pass.
     * @param {string} path
     * @param {unknown} body
     * @param {number} maxTries
     * @param {{ keepalive?: boolean, until?: AbortSignal }} options `until` ends the tries, but not one that is under way.
     */
    insist(path: string, body: unknown, maxTries: number, { keepalive, until }: {
        keepalive?: boolean;
        until?: AbortSignal;
    }): Promise<any>;
    /**
     * Follow the chat's calls until `signal` aborts, and resume after every drop.
     * @param {AbortSignal} signal
     * @param {{ call: (call: Call) => void, ready: () => void, dropped: (error: unknown) => void }} on
     */
    follow(signal: AbortSignal, on: {
        call: (call: Call) => void;
        ready: () => void;
        dropped: (error: unknown) => void;
    }): Promise<void>;
}
/**
 * The server-sent events of a bridge's response.
 * @param {Response} response
 * @param {() => void} [heard] Called for everything that arrives.
 * @returns {AsyncGenerator<{ event?: string, id?: string, data: string }>}
 */
export declare function readEvents(response: Response, heard?: () => void): AsyncGenerator<{
    event?: string;
    id?: string;
    data: string;
}>;
