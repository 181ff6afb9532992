/**
 * Why a call did not succeed. It is safe to show, as text.
 * @typedef {{ code: string, message: string }} Failure
 */
export type Failure = {
    code: string;
    message: string;
};
declare const MESSAGES: {
    "adapter-failed": string;
    "approval-denied": string;
    cancelled: string;
    "invalid-input": string;
    "invalid-output": string;
    "no-token": string;
    "out-of-scope": string;
    "policy-denied": string;
    "policy-error": string;
    "too-large": string;
    "tool-failed": string;
    unreachable: string;
};
/** Throw this in a tool to fail with a message that the model may see. It says that nothing changed. */
export declare class ToolError extends Error {
    code: string;
    /**
     * @param {string} message
     * @param {{ code?: string, cause?: unknown }} [options]
     */
    constructor(message: string, { code, cause }?: {
        code?: string;
        cause?: unknown;
    });
}
/**
 * @param {keyof typeof MESSAGES} code
 * @param {unknown} [cause]
 */
export declare function known(code: keyof typeof MESSAGES, cause?: unknown): ToolError;
/**
 * All that may be shown of something that was thrown.
 * @param {unknown} error
 * @returns {Failure}
 */
export declare function redact(error: unknown): Failure;
export {};
