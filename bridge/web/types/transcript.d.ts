/**
 * The messages that are posted. Without the oldest, a long chat or one with pictures never outgrows a request.
 * @param {unknown[]} messages
 */
export declare function newest(messages: unknown[]): unknown[];
