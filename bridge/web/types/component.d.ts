import type { Failure } from "./failure.js";
import type { ComponentTool } from "./tool.js";
export type Approval = {
    approver: "principal" | "operator";
    input: unknown;
    message?: string;
};
export type HeldUp = {
    state: "waiting" | "paused";
    waitingFor: import("./calls.js").Waiting[];
};
export type Snapshot<Props = any> = Readonly<{
    status: "idle";
    props?: undefined;
    callId?: undefined;
    error?: undefined;
    approval?: undefined;
    flow?: undefined;
} | {
    status: "loading";
    props?: Props;
    callId: string;
    error?: undefined;
    approval?: Approval;
    flow?: HeldUp;
} | {
    status: "success";
    props: Props;
    callId: string;
    error?: undefined;
    approval?: undefined;
    flow?: undefined;
} | {
    status: "empty";
    props: Props;
    callId: string;
    error?: undefined;
    approval?: undefined;
    flow?: undefined;
} | {
    status: "failure";
    props?: Props;
    callId: string;
    error: Failure;
    approval?: undefined;
    flow?: undefined;
}>;
export type Store<Props = any> = {
    subscribe: (listener: () => void) => () => void;
    getSnapshot: () => Snapshot<Props>;
};
export type Update = {
    callId: string;
    order: number;
    rank: number;
    tool: string;
    approval?: Approval;
    flow?: HeldUp;
    error?: Failure;
    done?: {
        output: unknown;
    };
    /**
     * The output as props, if that is known already.
     */
    shown?: {
        props: unknown;
        empty: boolean;
    };
};
/** @import { Failure } from "./failure.js" */
/** @import { ComponentTool } from "./tool.js" */
/** @typedef {{ approver: "principal" | "operator", input: unknown, message?: string }} Approval */
/** @typedef {{ state: "waiting" | "paused", waitingFor: import("./calls.js").Waiting[] }} HeldUp */
/**
 * What a component shows. While it is loading or has failed, `props` are still those of the last success.
 * @template [Props=any]
 * @typedef {Readonly<
 *   | { status: "idle", props?: undefined, callId?: undefined, error?: undefined, approval?: undefined, flow?: undefined }
 *   | { status: "loading", props?: Props, callId: string, error?: undefined, approval?: Approval, flow?: HeldUp }
 *   | { status: "success", props: Props, callId: string, error?: undefined, approval?: undefined, flow?: undefined }
 *   | { status: "empty", props: Props, callId: string, error?: undefined, approval?: undefined, flow?: undefined }
 *   | { status: "failure", props?: Props, callId: string, error: Failure, approval?: undefined, flow?: undefined }
 * >} Snapshot
 */
/**
 * What `useSyncExternalStore` takes. Both functions are stable, and so is a snapshot until it changes.
 * @template [Props=any]
 * @typedef {{ subscribe: (listener: () => void) => () => void, getSnapshot: () => Snapshot<Props> }} Store
 */
/**
 * News of a call. Of two updates the one with the higher `order` stands, and within a call the higher `rank`.
 * @typedef {object} Update
 * @property {string} callId
 * @property {number} order
 * @property {number} rank
 * @property {string} tool
 * @property {Approval} [approval]
 * @property {HeldUp} [flow]
 * @property {Failure} [error]
 * @property {{ output: unknown }} [done]
 * @property {{ props: unknown, empty: boolean }} [shown] The output as props, if that is known already.
 */
/** A part of a transcript is only a hint: the bus has the last word, and may still settle an `unknown` call. */
export declare const Rank: {
    hinted: number;
    underWay: number;
    hintedFailure: number;
    unknown: number;
    final: number;
};
/** The state of one component. It outlives a mount, so that a component that comes back shows what it showed. */
export declare class Component {
    #private;
    /** @type {Record<string, ComponentTool> | undefined} */
    tools: Record<string, ComponentTool> | undefined;
    /** @type {Store} */
    store: Store;
    /** @param {(error: unknown) => void} report */
    constructor(report: (error: unknown) => void);
    /** @param {string} key */
    tool(key: string): ComponentTool | undefined;
    /**
     * Whether this call is the newest, and its outcome is still to be learned.
     * @param {string} callId
     */
    awaits(callId: string): boolean;
    /**
     * Whether this call is the newest, and known only from a transcript.
     * @param {string} callId
     */
    hasOnlyHint(callId: string): boolean;
    /** @param {Update} update */
    apply(update: Update): Promise<void>;
    /** Forget every call. */
    clear(): void;
    /** Resolves once the snapshot is up to date. An update with no output to check is published at once. */
    refresh(): Promise<void>;
}
