import { Link } from "./link.js";
import { Session } from "./session.js";
export type Credentials = {
    urls: string[];
    user: string;
    password: string;
    app?: string;
    tls_ca?: string;
};
/** @typedef {{urls: string[], user: string, password: string, app?: string, tls_ca?: string}} Credentials */
/** Made by `connect`. Keep one for the life of the process. */
export declare class Bus {
    #private;
    /** @param {Link} link */
    constructor(link: Link);
    /**
     * One chat or agent run. `tools` is the scope: a call to any other tool is refused.
     * @param {string} id @param {import("./session.js").SessionOptions} options
     */
    session(id: string, options: import("./session.js").SessionOptions): Session;
    /**
     * The limits that have a `per`, in order of name, each with this app's fullest counts.
     * @param {object} [options]
     * @param {string} [options.name] Only this limit.
     * @param {string} [options.per] Only the count for this value of `per`, even if it is empty.
     * @param {number} [options.top] How many counts of each limit, up to 100.
     */
    limits(options?: {
        name?: string;
        per?: string;
        top?: number;
    }): Promise<import("./limits.js").Limit[]>;
    /**
     * Erase a principal's calls and artifacts, and cancel those that are unfinished. This cannot be undone.
     * @param {object} options
     * @param {string} options.principal
     * @param {string} options.by Who asked, for the record.
     * @param {boolean} [options.wait] Return when the cancelled calls have ended and the bytes have left every file.
     */
    erase(options: {
        principal: string;
        by: string;
        wait?: boolean;
    }): Promise<import("./erasure.js").Erasure>;
    /**
     * Give a flow the value that it waits for, or will. The same `key` counts once, so pass a webhook's delivery id.
     * @param {string} callId @param {string} name @param {unknown} [value] @param {{key?: string | undefined}} [options]
     */
    signal(callId: string, name: string, value?: unknown, { key }?: {
        key?: string | undefined;
    }): Promise<import("./result.js").Result>;
    close(): Promise<void>;
}
/**
 * Connect by the options, else TOOLBUS_URL and TOOLBUS_CREDS, else to the `toolbus dev` of TOOLBUS_DIR.
 * @param {object} [options]
 * @param {string} [options.url]
 * @param {string | Credentials} [options.creds] An app's credentials, or the path of their file.
 * @param {number} [options.unavailableAfter] Seconds of silence before BusUnavailable.
 */
export declare function connect({ url, creds, unavailableAfter }?: {
    url?: string;
    creds?: string | Credentials;
    unavailableAfter?: number;
}): Promise<Bus>;
