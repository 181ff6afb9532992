import { Chat } from "./chat.js";
import type { Call } from "./calls.js";
import type { Failure } from "./failure.js";
export type Manifest = {
    version: string;
    components: {
        id: string;
        tools: string[];
    }[];
};
export type ControllerOptions = {
    /**
     * The manifest's version, which the server's catalog may insist on.
     */
    version?: string;
    /**
     * Leave it out to run a model in this page, with `tools()`.
     */
    bridge?: import("./connection.js").BridgeOptions;
    /**
     * Required without a bridge. With one, the server's policy has its say first.
     */
    authorize?: import("./tool.js").Authorize;
    /**
     * Gets the raw causes of what fails in this page. By default they go to the console.
     */
    onError?: (error: unknown) => void;
    /**
     * Hears of every call of the chat, perhaps more than once.
     */
    onCall?: (call: Call) => void;
    /**
     * Hears when the event stream is lost or back.
     */
    onConnection?: (online: boolean) => void;
};
/** The components of one page in one chat. Making one has no side effects, so it may be made while rendering. */
export declare class Controller {
    #private;
    /** The chat's messages as the server has them, for a page without `useChat`, or to keep that one's up to date. */
    chat: Chat;
    /** @param {ControllerOptions} options */
    constructor(options: ControllerOptions);
    /**
     * Offer a component's tools to the model. Each instance has an id of its own.
     * @param {string} id
     * @param {Record<string, import("./tool.js").ComponentTool>} tools By key.
     * @returns {() => void} Unmounts it.
     */
    mount(id: string, tools: Record<string, import("./tool.js").ComponentTool>): () => void;
    /**
     * A component's snapshot, for `useSyncExternalStore`. It may be asked for before the component is mounted.
     * @template [Props=any]
     * @param {string} id
     * @returns {import("./component.js").Store<Props>}
     */
    store<Props = any>(id: string): import("./component.js").Store<Props>;
    /** @returns {Manifest} The addresses that are mounted, and nothing else. */
    manifest(): Manifest;
    /**
     * Follow the chat's calls, and run those that are for a browser.
     * @returns {() => void} Disconnects.
     */
    connect(): () => void;
    /**
     * For `new DefaultChatTransport(controller.transportOptions())`. It adds the token and the manifest, sends a request
     * until it arrives, picks up a stream that breaks or falls silent, and carries `stop()` to the server.
     */
    transportOptions(): {
        api: string;
        fetch: typeof fetch;
        /** @param {{ messages: unknown[], messageId?: string, trigger?: string }} request */
        prepareSendMessagesRequest: ({ messages, messageId, trigger }: {
            messages: unknown[];
            messageId?: string;
            trigger?: string;
        }) => {
            body: {
                messages: unknown[];
                messageId: string | undefined;
                trigger: string | undefined;
                manifest: Manifest;
            };
        };
    };
    /**
     * For `useChat`'s `onToolCall`. It runs nothing, since that fires before any approval: it publishes `loading`.
     * @type {(options: { toolCall: { toolCallId: string, toolName: string, input: unknown } }) => void}
     */
    handleToolCall: (options: {
        toolCall: {
            toolCallId: string;
            toolName: string;
            input: unknown;
        };
    }) => void;
    /**
     * Take any part of a message, as often as you like. A part that contradicts an earlier one changes nothing.
     * @type {(part: { type: string }) => Failure | undefined} Returns `adapter-failed` for such a part.
     */
    applyToolPart: (part: {
        type: string;
    }) => Failure | undefined;
    /**
     * The mounted tools for the AI SDK, when the model runs in this page. Make them anew for each turn.
     * @param {{ turn?: string }} [options] Tools that are made with the same `turn` share their replays.
     */
    tools({ turn }?: {
        turn?: string;
    }): Record<string, import("./local.js").SdkTool>;
    /**
     * Approve as the end user. Like the three below, it is sent again until it arrives, and rejects with a `ToolError`.
     * @param {string} id That of a call, or of an approval that a flow waits for.
     * @param {{ input?: unknown }} [options] With `input`, the tool gets that whole input instead.
     */
    approve: (id: string, { input }?: {
        input?: unknown;
    }) => Promise<Call>;
    /**
     * @param {string} id
     * @param {{ message?: string }} [options] The model is told `message`.
     */
    deny: (id: string, { message }?: {
        message?: string;
    }) => Promise<Call>;
    /**
     * Answer a question that a flow waits for.
     * @param {string} id
     * @param {unknown} value
     */
    reply: (id: string, value: unknown) => Promise<Call>;
    /** @param {string} callId */
    cancel: (callId: string) => Promise<Call>;
}
