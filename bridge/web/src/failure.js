/**
 * Why a call did not succeed. It is safe to show, as text.
 * @typedef {{ code: string, message: string }} Failure
 */

const MESSAGES = {
  "adapter-failed": "This call was made before with other input or another outcome. The first stands.",
  "approval-denied": "The approver denied this call.",
  cancelled: "The call was cancelled.",
  "invalid-input": "The input does not match the tool's schema.",
  "invalid-output": "The tool ran, but its output could not be used.",
  "no-token": "The token function must return the bare token, with no quotes or JSON around it.",
  "out-of-scope": "This tool is not available in this turn.",
  "policy-denied": "The page does not allow this call.",
  "policy-error": "The page could not decide, so the call was not run.",
  "too-large": "The request is too large.",
  "tool-failed": "The tool failed unexpectedly.",
  unreachable: "The server cannot be reached.",
};

/** Throw this in a tool to fail with a message that the model may see. It says that nothing changed. */
export class ToolError extends Error {
  /**
   * @param {string} message
   * @param {{ code?: string, cause?: unknown }} [options]
   */
  constructor(message, { code = "tool-error", cause } = {}) {
    super(message, { cause });
    if (!/^[\w.-]{1,64}$/.test(code)) throw new TypeError("An error code has 1 to 64 letters, digits, '_', '.' or '-'.");
    this.name = "ToolError";
    this.code = code;
  }
}

/**
 * @param {keyof typeof MESSAGES} code
 * @param {unknown} [cause]
 */
export function known(code, cause) {
  return new ToolError(MESSAGES[code], { code, cause });
}

/**
 * All that may be shown of something that was thrown.
 * @param {unknown} error
 * @returns {Failure}
 */
export function redact(error) {
  const { code, message } = error instanceof ToolError ? error : known("tool-failed");
  return Object.freeze({ code, message });
}
