/** Where a tool call stands in the AI SDK's messages, which is what its key is made of. */
export type ModelMessage = import("ai").ModelMessage;
export type Place = {
    step: number;
    position: number;
};
export type Answered = Place & {
    call: import("ai").ToolCallPart;
    approvalId: string;
    approved: boolean;
    reason?: string;
};
/**
 * The calls to `names` that the last message approves or denies, and that have not run yet.
 * @param {ModelMessage[]} messages @param {string[]} names @returns {Answered[]}
 */
export declare function answeredCalls(messages: ModelMessage[], names: string[]): Answered[];
/** The messages, with a denial in the last one turned into an approval. @param {ModelMessage[]} messages @param {Answered} denial */
export declare function withoutDenial(messages: ModelMessage[], { approvalId, call }: Answered): ModelMessage[];
/** Gives each new call its place. The SDK hands all calls of one response the same array of messages. */
export declare class Places {
    #private;
    /** `prepareStep` may shorten what `add` sees, and an approval is placed by the whole. @param {ModelMessage[]} transcript */
    constructor(transcript: ModelMessage[]);
    /** For a call that has just arrived. @param {ModelMessage[]} messages @param {string} id @returns {Place} */
    add(messages: ModelMessage[], id: string): Place;
    /** For a call that is to run. Ids may repeat. @param {ModelMessage[]} messages @param {string} id @returns {Place} */
    take(messages: ModelMessage[], id: string): Place;
}
