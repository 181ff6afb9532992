/** The tool scope for AI SDK 7: what a model may call in one turn. */
export type ModelMessage = import("ai").ModelMessage;
export type Result = import("./result.js").Result;
export type Session = import("./session.js").Session;
export type ToolSpec = import("./session.js").ToolSpec;
export type Place = import("./transcript.js").Place;
export type CallContext = {
    toolCallId: string;
    messages: ModelMessage[];
    abortSignal?: AbortSignal | undefined;
};
export type Call = {
    spec: ToolSpec;
    input: any;
    id: string;
    place: Place;
};
export type ScopeOptions = {
    /**
     * Names the turn. It must be the same after an approval or a restart.
     */
    turn: string;
    /**
     * The transcript so far. Denials in it are passed on to the bus.
     */
    messages: ModelMessage[];
    /**
     * Recorded with each call, and shown to policy.
     */
    model?: import("ai").LanguageModel;
    /**
     * A business id.
     */
    key?: (tool: ToolSpec, input: any) => string | undefined | Promise<string | undefined>;
    /**
     * True asks the user first.
     */
    needsApproval?: (tool: ToolSpec, input: any) => boolean | Promise<boolean>;
    /**
     * Wait for an operator, instead of telling the model that the call is parked.
     */
    waitForApproval?: boolean;
    errors?: "return" | "throw";
    /**
     * Seconds.
     */
    timeout?: number;
    /**
     * Seconds.
     */
    startWithin?: number;
    /**
     * By default 32 KiB.
     */
    maxOutputBytes?: number;
    /**
     * The model gets only `result.forModel()`.
     */
    onResult?: (result: Result, toolCallId: string) => void;
    onProgress?: (data: unknown, toolCallId: string) => void;
};
/**
 * The session's tools for one request. Spread it into `streamText` or `generateText`.
 * @param {Session} session @param {ScopeOptions} options
 */
export declare function toolScope(session: Session, options: ScopeOptions): Promise<{
    messages: import("ai").ModelMessage[];
    activeTools: string[];
    /** @type {import("ai").ToolSet} */
    tools: import("ai").ToolSet;
    toolApproval: {
        [k: string]: (input: unknown, context: CallContext) => Promise<"not-applicable" | "user-approval">;
    };
}>;
