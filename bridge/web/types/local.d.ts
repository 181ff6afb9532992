import type { Component } from "./component.js";
import type { Address } from "./names.js";
export type SdkTool = {
    description: string;
    inputSchema: any;
    needsApproval: (input: any) => Promise<boolean>;
    execute: (input: any, options: {
        toolCallId: string;
        messages?: unknown[];
        abortSignal?: AbortSignal;
    }) => Promise<unknown>;
};
/** Component tools for a model in this same runtime. With no bus, a replay is known only within this page. */
export declare class LocalTools {
    #private;
    /** @param {{ component: (id: string) => Component, authorize: import("./tool.js").Authorize, report: (error: unknown) => void }} host */
    constructor(host: {
        component: (id: string) => Component;
        authorize: import("./tool.js").Authorize;
        report: (error: unknown) => void;
    });
    /**
     * @param {Address[]} addresses
     * @param {string} [turn]
     * @returns {Record<string, SdkTool>}
     */
    tools(addresses: Address[], turn?: string): Record<string, SdkTool>;
    /** @param {import("./parts.js").ToolPart} part */
    applyPart(part: import("./parts.js").ToolPart): void;
}
