/**
 * Lets a model drive the components of a page. Nothing here touches the DOM: props are data, for your own rendering.
 *
 * @typedef {import("./failure.js").Failure} Failure
 * @typedef {import("./calls.js").Call} Call
 * @typedef {import("./calls.js").Waiting} Waiting
 * @typedef {import("./chat.js").ChatSnapshot} ChatSnapshot
 * @typedef {import("./connection.js").BridgeOptions} BridgeOptions
 * @typedef {import("./controller.js").ControllerOptions} ControllerOptions
 * @typedef {import("./controller.js").Manifest} Manifest
 * @typedef {import("./tool.js").Authorize} Authorize
 * @typedef {import("./tool.js").ToolContext} ToolContext
 */
export type Failure = import("./failure.js").Failure;
export type Call = import("./calls.js").Call;
export type Waiting = import("./calls.js").Waiting;
export type ChatSnapshot = import("./chat.js").ChatSnapshot;
export type BridgeOptions = import("./connection.js").BridgeOptions;
export type ControllerOptions = import("./controller.js").ControllerOptions;
export type Manifest = import("./controller.js").Manifest;
export type Authorize = import("./tool.js").Authorize;
export type ToolContext = import("./tool.js").ToolContext;
export type ComponentTool<Props = any, Input = any, Output = any> = import("./tool.js").ComponentTool<Props, Input, Output>;
export type Snapshot<Props = any> = import("./component.js").Snapshot<Props>;
/**
 * @template [Props=any], [Input=any], [Output=any]
 * @typedef {import("./tool.js").ComponentTool<Props, Input, Output>} ComponentTool
 */
/**
 * @template [Props=any]
 * @typedef {import("./component.js").Snapshot<Props>} Snapshot
 */
export { readEvents } from "./connection.js";
export { Controller } from "./controller.js";
export { ToolError } from "./failure.js";
export { modelName } from "./names.js";
