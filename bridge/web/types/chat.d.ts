import type { Call } from "./calls.js";
import type { Failure } from "./failure.js";
export type Part = {
    type: string;
    [field: string]: any;
};
export type Message = {
    id: string;
    role: "user" | "assistant";
    parts: Part[];
};
export type ChatSnapshot = {
    messages: Message[];
    /**
     * Where the call of each tool part stands, by its `toolCallId`.
     */
    calls: Record<string, Call>;
    /**
     * That of the latest turn.
     */
    status: "loading" | "ready" | "submitted" | "streaming" | "awaiting-approval";
    /**
     * While this is false, the rest may be out of date.
     */
    live: boolean;
    /**
     * The ids of approvals and questions whose answers are on their way.
     */
    answering: string[];
    /**
     * Why the latest question was refused, or its turn failed.
     */
    error?: Failure;
};
export type Turn = {
    run: string;
    turn: string;
    state: "running" | "awaiting-approval" | "finished" | "stopped" | "failed";
    question: Message;
    reply: Message;
    calls: Call[];
    error?: Failure;
    draft?: string;
    final?: boolean;
};
export type ChatHost = {
    /**
     * Have the event stream carry turns.
     */
    follow: () => void;
    /**
     * Gives the run.
     */
    post: (messages: Message[], trigger: string, signal: AbortSignal) => Promise<string | undefined>;
    stop: (turn: string) => Promise<unknown>;
    apply: (part: Part) => unknown;
    /**
     * Have the components forget their data.
     */
    clear: () => void;
    report: (error: unknown) => void;
};
/** @import { Call } from "./calls.js" */
/** @import { Failure } from "./failure.js" */
/** @typedef {{ type: string, [field: string]: any }} Part */
/** @typedef {{ id: string, role: "user" | "assistant", parts: Part[] }} Message A `UIMessage` of the AI SDK. */
/**
 * @typedef {object} ChatSnapshot
 * @property {Message[]} messages
 * @property {Record<string, Call>} calls Where the call of each tool part stands, by its `toolCallId`.
 * @property {"loading" | "ready" | "submitted" | "streaming" | "awaiting-approval"} status That of the latest turn.
 * @property {boolean} live While this is false, the rest may be out of date.
 * @property {string[]} answering The ids of approvals and questions whose answers are on their way.
 * @property {Failure} [error] Why the latest question was refused, or its turn failed.
 */
/**
 * @typedef {object} Turn
 * @property {string} run
 * @property {string} turn
 * @property {"running" | "awaiting-approval" | "finished" | "stopped" | "failed"} state
 * @property {Message} question
 * @property {Message} reply
 * @property {Call[]} calls
 * @property {Failure} [error]
 * @property {string} [draft]
 * @property {boolean} [final]
 */
/**
 * @typedef {object} ChatHost
 * @property {() => void} follow Have the event stream carry turns.
 * @property {(messages: Message[], trigger: string, signal: AbortSignal) => Promise<string | undefined>} post Gives the run.
 * @property {(turn: string) => Promise<unknown>} stop
 * @property {(part: Part) => unknown} apply
 * @property {() => void} clear Have the components forget their data.
 * @property {(error: unknown) => void} report
 */
/** The chat as the server has it. It is the same in every tab and browser, and the page stores nothing. */
export declare class Chat {
    #private;
    /** @param {ChatHost} host */
    constructor(host: ChatHost);
    /** @type {(listener: () => void) => () => void} For `useSyncExternalStore`. The first one starts to load the chat. */
    subscribe: (listener: () => void) => () => void;
    getSnapshot: () => ChatSnapshot;
    /**
     * Ask a question. It is sent until the server has it.
     * @param {string | Part[]} question A text, or the text and file parts of a message.
     * @returns {Promise<boolean>} False if it was not taken: the chat is loading or answering, or `error` says why.
     */
    send: (question: string | Part[]) => Promise<boolean>;
    /** Have the latest answer written anew, as after an error. Its calls are not made again. */
    regenerate: () => Promise<boolean>;
    /** End the latest turn, in whichever tab it was asked. Its unfinished calls are cancelled, as far as that is safe. */
    stop: () => Promise<void>;
    /**
     * Bring `useChat`'s messages up to date with what has happened elsewhere. Older ones than the server has are kept.
     * @template {{ id: string, parts: any[] }} Own
     * @param {Own[]} messages
     * @returns {Own[]} The same array, if nothing is new.
     */
    merge: <Own extends {
        id: string;
        parts: any[];
    }>(messages: Own[]) => Own[];
    /** For the controller, which feeds this store. */
    feed: {
        /** The event stream's `turns` parameter, if there is to be one. */
        known: () => string | undefined;
        /** @type {(event: string, data: any) => void} */
        hear: (event: string, data: any) => void;
        /** @param {boolean} live */
        mark: (live: boolean) => void;
        /** @type {(id: string, answered: Promise<Call>) => Promise<Call>} */
        answer: (id: string, answered: Promise<Call>) => Promise<Call>;
    };
}
