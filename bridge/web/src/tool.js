import { known, ToolError } from "./failure.js";

/**
 * A Standard Schema, as Zod, Valibot and ArkType make them.
 * @template Value
 * @typedef {{ "~standard": { validate: (value: unknown) => Checked<Value> | Promise<Checked<Value>>, jsonSchema?: unknown } }} Schema
 */

/**
 * @template Value
 * @typedef {{ value: Value, issues?: undefined } | { issues: ReadonlyArray<Issue> }} Checked
 */

/** @typedef {{ message: string, path?: ReadonlyArray<PropertyKey | { key: PropertyKey }> }} Issue */

/**
 * @typedef {object} ToolContext
 * @property {string} callId
 * @property {number} attempt 1 for the first run. Only a repeatable tool ever sees more.
 * @property {AbortSignal} signal The call was cancelled, or is no longer this tab's.
 */

/**
 * @template [Props=any], [Input=any], [Output=any]
 * @typedef {object} ComponentTool
 * @property {Schema<Input>} [input] Checked before `execute`.
 * @property {Schema<Output>} [output] Checked before `toProps`.
 * @property {(input: Input, context: ToolContext) => unknown} [execute] For a tool that runs in the browser. Without it, the output is the input.
 * @property {(output: Output) => Props} [toProps] Without it, the props are the output.
 * @property {(props: Props) => boolean} [isEmpty] By default `null` and `[]` are empty.
 * @property {string} [description] Only for `Controller.tools`. With a bridge, its catalog decides this and the next two.
 * @property {boolean | ((input: Input) => boolean | Promise<boolean>)} [needsApproval]
 * @property {(output: Output) => unknown} [projection] What the model may see of the output.
 */

/**
 * The host's say on each call that would run in this page. Only `true` lets it run.
 * @typedef {(call: { component: string, tool: string, input: unknown, callId: string }) => boolean | Promise<boolean>} Authorize
 */

/**
 * The same steps for every call that runs in this page, wherever its model is. What it throws is not redacted yet.
 * @param {import("./names.js").Address} address
 * @param {ComponentTool} tool
 * @param {unknown} given
 * @param {ToolContext} context
 * @param {Authorize | undefined} authorize
 * @returns {Promise<unknown>} The output, not yet checked.
 */
export async function runTool(address, tool, given, context, authorize) {
  const checked = await check(tool.input, given);
  if (checked.issues) throw new ToolError(describe(checked.issues), { code: "invalid-input" });
  let allowed;
  try {
    allowed = !authorize || (await authorize({ ...address, input: checked.value, callId: context.callId }));
  } catch (error) {
    throw known("policy-error", error);
  }
  if (allowed !== true) throw known("policy-denied");
  if (context.signal.aborted) throw known("cancelled");
  return tool.execute ? await tool.execute(checked.value, context) : checked.value;
}

/**
 * Check an output and map it to props.
 * @param {ComponentTool} tool
 * @param {unknown} output
 * @returns {Promise<{ output: unknown, props: unknown, empty: boolean }>}
 */
export async function present(tool, output) {
  try {
    const checked = await check(tool.output, output);
    if (checked.issues) throw new TypeError(describe(checked.issues));
    const props = tool.toProps ? tool.toProps(checked.value) : checked.value;
    const empty = tool.isEmpty ? tool.isEmpty(props) : props == null || (Array.isArray(props) && !props.length);
    return { output: checked.value, props, empty };
  } catch (error) {
    throw known("invalid-output", error);
  }
}

/**
 * @param {Schema<unknown> | undefined} schema
 * @param {unknown} value
 * @returns {Checked<unknown> | Promise<Checked<unknown>>}
 */
export function check(schema, value) {
  return schema ? schema["~standard"].validate(value) : { value };
}

/** @param {ReadonlyArray<Issue>} issues */
function describe([issue]) {
  const steps = (issue?.path ?? []).map((step) => String(typeof step === "object" ? step.key : step));
  return `${["$", ...steps].join(".")}: ${issue?.message}`.slice(0, 500);
}
