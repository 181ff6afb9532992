import type { Call } from "./calls.js";
import type { Connection } from "./connection.js";
export type Ending = {
    type: "returned";
    output: unknown;
} | {
    type: "declined";
    code: string;
    message: string;
} | {
    type: "threw";
    detail: string;
} | {
    type: "left";
};
export type Handler = (input: unknown, context: import("./tool.js").ToolContext) => Promise<unknown>;
/** Claims the calls that run in a browser, keeps them while their tools run, and answers. */
export declare class Runner {
    #private;
    /**
     * @param {Connection} connection
     * @param {AbortSignal} signal
     * @param {{ handlerOf: (call: Call) => Handler | undefined, hear: (call: Call) => void, report: (error: unknown) => void }} host
     */
    constructor(connection: Connection, signal: AbortSignal, host: {
        handlerOf: (call: Call) => Handler | undefined;
        hear: (call: Call) => void;
        report: (error: unknown) => void;
    });
    /** @param {Call} call News from the event stream. */
    notice(call: Call): void;
    /** Also called when a component is mounted, since a call may have been waiting for it. */
    takeOffers(): void;
}
