/** The base of what toolbus throws. `code` is set when the bus rejected a request. */
export class ToolbusError extends Error {
  /** @param {string} message @param {string} [code] */
  constructor(message, code) {
    super(message);
    this.name = new.target.name;
    this.code = code;
  }
}

/** The bus did not answer. If `key` is set, that call may still run: send it again with this key. */
export class BusUnavailable extends ToolbusError {
  /** @param {number} seconds @param {string} [key] */
  constructor(seconds, key) {
    super(`The bus has not answered for ${seconds} s.${key ? " The call may still run, and must not be repeated." : ""}`);
    this.seconds = seconds;
    this.key = key;
  }
}

/** A call has no output. `result` says why. */
export class CallFailed extends ToolbusError {
  /** @param {import("./result.js").Result} result */
  constructor(result) {
    const { tool, state, error } = result;
    super(error ? `${tool}: ${error.code}: ${error.message}` : `${tool} is ${state}.`, error?.code);
    this.result = result;
  }
}
