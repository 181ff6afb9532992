export type Schema<Value> = {
    "~standard": {
        validate: (value: unknown) => Checked<Value> | Promise<Checked<Value>>;
        jsonSchema?: unknown;
    };
};
export type Checked<Value> = {
    value: Value;
    issues?: undefined;
} | {
    issues: ReadonlyArray<Issue>;
};
export type Issue = {
    message: string;
    path?: ReadonlyArray<PropertyKey | {
        key: PropertyKey;
    }>;
};
export type ToolContext = {
    callId: string;
    /**
     * 1 for the first run. Only a repeatable tool ever sees more.
     */
    attempt: number;
    /**
     * The call was cancelled, or is no longer this tab's.
     */
    signal: AbortSignal;
};
export type ComponentTool<Props = any, Input = any, Output = any> = {
    /**
     * Checked before `execute`.
     */
    input?: Schema<Input>;
    /**
     * Checked before `toProps`.
     */
    output?: Schema<Output>;
    /**
     * For a tool that runs in the browser. Without it, the output is the input.
     */
    execute?: (input: Input, context: ToolContext) => unknown;
    /**
     * Without it, the props are the output.
     */
    toProps?: (output: Output) => Props;
    /**
     * By default `null` and `[]` are empty.
     */
    isEmpty?: (props: Props) => boolean;
    /**
     * Only for `Controller.tools`. With a bridge, its catalog decides this and the next two.
     */
    description?: string;
    needsApproval?: boolean | ((input: Input) => boolean | Promise<boolean>);
    /**
     * What the model may see of the output.
     */
    projection?: (output: Output) => unknown;
};
export type Authorize = (call: {
    component: string;
    tool: string;
    input: unknown;
    callId: string;
}) => boolean | Promise<boolean>;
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
export declare function runTool(address: import("./names.js").Address, tool: ComponentTool, given: unknown, context: ToolContext, authorize: Authorize | undefined): Promise<unknown>;
/**
 * Check an output and map it to props.
 * @param {ComponentTool} tool
 * @param {unknown} output
 * @returns {Promise<{ output: unknown, props: unknown, empty: boolean }>}
 */
export declare function present(tool: ComponentTool, output: unknown): Promise<{
    output: unknown;
    props: unknown;
    empty: boolean;
}>;
/**
 * @param {Schema<unknown> | undefined} schema
 * @param {unknown} value
 * @returns {Checked<unknown> | Promise<Checked<unknown>>}
 */
export declare function check(schema: Schema<unknown> | undefined, value: unknown): Checked<unknown> | Promise<Checked<unknown>>;
