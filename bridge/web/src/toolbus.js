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
