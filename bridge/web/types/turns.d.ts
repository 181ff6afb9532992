import type { Connection, Stream } from "./connection.js";
export type Message = {
    id?: string;
    role?: string;
};
export type Chunk = {
    type: string;
    [field: string]: any;
};
/**
 * Send a turn's request until the bridge answers it. A turn that is posted twice runs once.
 * @param {Connection} connection
 * @param {RequestInfo | URL} url
 * @param {RequestInit} init
 * @param {AbortSignal} [until] Ends the tries, but not one that is under way: only its answer names the turn.
 */
export declare function reach(connection: Connection, url: RequestInfo | URL, init: RequestInit, until?: AbortSignal): Promise<Stream>;
/**
 * A response for the AI SDK whose body outlasts the connections that feed it.
 * @param {Connection} connection
 * @param {Stream} first
 * @param {Message[]} posted
 * @param {AbortSignal} [signal]
 */
export declare function unbroken(connection: Connection, first: Stream, posted: Message[], signal?: AbortSignal): Response;
