/** The base of what toolbus throws. `code` is set when the bus rejected a request. */
export declare class ToolbusError extends Error {
    code: string | undefined;
    /** @param {string} message @param {string} [code] */
    constructor(message: string, code?: string);
}
/** The bus did not answer. If `key` is set, that call may still run: send it again with this key. */
export declare class BusUnavailable extends ToolbusError {
    seconds: number;
    key: string | undefined;
    /** @param {number} seconds @param {string} [key] */
    constructor(seconds: number, key?: string);
}
/** A call has no output. `result` says why. */
export declare class CallFailed extends ToolbusError {
    result: import("./result.js").Result;
    /** @param {import("./result.js").Result} result */
    constructor(result: import("./result.js").Result);
}
