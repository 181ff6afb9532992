export type ToolPart = {
    type: string;
    toolCallId: string;
    state: string;
    toolName?: string;
    input?: unknown;
    output?: unknown;
    errorText?: string;
    callProviderMetadata?: any;
    resultProviderMetadata?: any;
};
/**
 * A tool part of an AI SDK message.
 * @typedef {object} ToolPart
 * @property {string} type
 * @property {string} toolCallId
 * @property {string} state
 * @property {string} [toolName]
 * @property {unknown} [input]
 * @property {unknown} [output]
 * @property {string} [errorText]
 * @property {any} [callProviderMetadata]
 * @property {any} [resultProviderMetadata]
 */
/**
 * What a part says of its call, before the call's own record is heard.
 * @param {ToolPart} part
 * @returns {Pick<import("./component.js").Update, "rank" | "error" | "approval">}
 */
export declare function hintOf(part: ToolPart): Pick<import("./component.js").Update, "rank" | "error" | "approval">;
/** Remembers the parts of a bridge's calls, to tell a replay from a contradiction. */
export declare class PartLedger {
    #private;
    /**
     * @param {ToolPart} part
     * @returns {"new" | "replay" | "conflict"}
     */
    record(part: ToolPart): "new" | "replay" | "conflict";
}
