/** The caller's side of the protocol: send until the bus answers, since any message may be lost. */
export type Message = Record<string, any>;
export type Conversation = {
    /**
     * What to send. `send` counts from 1.
     */
    message: (send: number) => Message;
    isLast: (answer: Message, send: number) => boolean;
    signal?: AbortSignal | undefined;
    /**
     * The key of the call that may still run if the bus falls silent.
     */
    key?: string | undefined;
};
export declare const newId: () => string;
export declare class Link {
    #private;
    /** @param {import("@nats-io/transport-node").NatsConnection} connection @param {string} app @param {number} patience */
    constructor(connection: import("@nats-io/transport-node").NatsConnection, app: string, patience: number);
    /** @param {Message} message @param {string} [answerType] */
    ask(message: Message, answerType?: string): Promise<Message>;
    /** @param {"call" | "request"} door @param {Conversation} conversation @returns {Promise<Message>} */
    converse(door: "call" | "request", { message, isLast, signal, key }: Conversation): Promise<Message>;
    /** Sends what is still buffered, such as a cancel, unless the server is away. */
    close(): Promise<void>;
}
