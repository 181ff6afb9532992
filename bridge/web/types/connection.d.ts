import { ToolError } from "./failure.js";
export type ServerEvent = {
    event?: string;
    id?: string;
    data: string;
};
export type Stream = {
    response: Response;
    events: AsyncGenerator<ServerEvent>;
    close: () => void;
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
/** The bridge's own no. `body` is its JSON text. */
export declare class Refusal extends ToolError {
    status: number;
    body: string;
    /**
     * @param {{ code: string, message: string }} problem
     * @param {number} status
     */
    constructor({ code, message }: {
        code: string;
        message: string;
    }, status: number);
}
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
     * @param {number} [patience] In milliseconds.
     * @returns {Promise<any>}
     */
    ask(method: "GET" | "POST", path: string, body?: unknown, init?: RequestInit, patience?: number): Promise<any>;
    /**
     * Send what is safe to send twice, and again after a silence or a failure that may pass. Without a body it is a GET.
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
     * Open an event stream, which fails when it falls silent or the browser goes offline. Close it when done.
     * @param {RequestInfo | URL} url
     * @param {RequestInit} init
     * @param {number} tries How many have failed before this one.
     * @returns {Promise<Stream>}
     */
    stream(url: RequestInfo | URL, init: RequestInit, tries: number): Promise<Stream>;
    /**
     * Follow the chat's events until `signal` aborts, and resume after every drop.
     * @param {AbortSignal} signal
     * @param {{ turns: () => string | undefined, event: (name: string, data: any) => void, dropped: (error: unknown) => void }} on
     */
    follow(signal: AbortSignal, on: {
        turns: () => string | undefined;
        event: (name: string, data: any) => void;
        dropped: (error: unknown) => void;
    }): Promise<void>;
    /** Have `follow` open its stream anew. */
    reopen(): void;
}
/**
 * The server-sent events of a bridge's response.
 * @param {Response} response
 * @param {() => void} [heard] Called for everything that arrives.
 * @returns {AsyncGenerator<ServerEvent>}
 */
export declare function readEvents(response: Response, heard?: () => void): AsyncGenerator<ServerEvent>;
