/** toolbus for TypeScript backends: call tools over NATS, and give them to the AI SDK. It runs on Node. */
export { Bus, connect } from "./bus.js";
export { BusUnavailable, CallFailed, ToolbusError } from "./errors.js";
export { defaultKey } from "./keys.js";
export { Result } from "./result.js";
export { Session } from "./session.js";
export { toolScope } from "./scope.js";
