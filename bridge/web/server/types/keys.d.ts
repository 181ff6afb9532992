export declare const MAX_TEXT = 512;
/** Half a surrogate pair cannot be sent. Python puts "?" in its place too. @param {string} text */
export declare const wellFormed: (text: string) => string;
/**
 * Stored calls are found by it, so it must never change. The Python scope makes the same one.
 * @param {string} turn @param {number | string} step @param {number} position @param {string} [toolCallId]
 */
export declare function defaultKey(turn: string, step: number | string, position: number, toolCallId?: string): string;
/** @param {string} what @param {unknown} text */
export declare function checkedText(what: string, text: unknown): string;
