import { Rank } from "./component.js";
import { known, redact, ToolError } from "./failure.js";
import { canonical, Recent } from "./memory.js";
import { modelName, randomId } from "./names.js";
import { hintOf } from "./parts.js";
import { check, present, runTool } from "./tool.js";

/** @import { Component } from "./component.js" */
/** @import { Address } from "./names.js" */

/**
 * A tool as the AI SDK takes it.
 * @typedef {object} SdkTool
 * @property {string} description
 * @property {any} inputSchema
 * @property {(input: any) => Promise<boolean>} needsApproval
 * @property {(input: any, options: { toolCallId: string, messages?: unknown[], abortSignal?: AbortSignal }) => Promise<unknown>} execute
 */

const APPLIED = Object.freeze({ status: "applied" });
const MAX_PROJECTION_CHARS = 32 * 1024;
const MAY_HAVE_HAPPENED = "Its effect may have happened. Do not try again; tell the user.";

/** Component tools for a model in this same runtime. With no bus, a replay is known only within this page. */
export class LocalTools {
  /** @type {Map<string, Address>} */
  #addresses = new Map();
  /** @type {Recent<{ request: string, result: Promise<unknown> }>} */
  #calls = new Recent(2048);
  /** By call id and input, the states that a transcript has shown. */
  #parts = /** @type {Recent<{ order: number, ran: boolean, states: Set<string> }>} */ (new Recent(8192));
  #order = 0;
  #host;

  /** @param {{ component: (id: string) => Component, authorize: import("./tool.js").Authorize, report: (error: unknown) => void }} host */
  constructor(host) {
    this.#host = host;
  }

  /**
   * @param {Address[]} addresses
   * @param {string} [turn]
   * @returns {Record<string, SdkTool>}
   */
  tools(addresses, turn = randomId()) {
    /** @type {Record<string, SdkTool>} */
    const tools = {};
    const stepOf = stepCounter();
    for (const address of addresses) {
      const [name, tool] = [modelName(address), this.#host.component(address.component).tool(address.tool)];
      const about = `The tool "${address.tool}" of the component "${address.component}"`;
      const jsonSchema = tool?.input?.["~standard"].jsonSchema;
      if (!tool?.description?.trim()) throw new TypeError(`${about} has no description.`);
      if (!jsonSchema) throw new TypeError(`${about} needs an input schema that can give JSON Schema, such as Zod 4's.`);
      if (name in tools) throw new TypeError(`${about} gets the name ${name}, which another tool has.`);
      this.#addresses.set(name, address);
      tools[name] = {
        description: tool.description,
        // The input reaches `execute` as the model wrote it, and is checked there.
        inputSchema: {
          "~standard": { version: 1, vendor: "toolbus", jsonSchema, validate: (/** @type {unknown} */ value) => ({ value }) },
        },
        needsApproval: async (input) => {
          if (typeof tool.needsApproval !== "function") return Boolean(tool.needsApproval);
          try {
            const checked = await check(tool.input, input);
            return !checked.issues && (await tool.needsApproval(checked.value));
          } catch (error) {
            this.#host.report(error);
            return true;
          }
        },
        execute: (input, { toolCallId, messages, abortSignal }) => {
          const [key, request] = [canonical([turn, stepOf(messages ?? []), toolCallId]), canonical([name, input])];
          const first = this.#calls.get(key);
          if (first) return first.request === request ? first.result : Promise.resolve(toldOf(known("adapter-failed")));
          const result = this.#run(address, input, toolCallId, abortSignal ?? new AbortController().signal);
          return this.#calls.set(key, { request, result }).result;
        },
      };
    }
    return tools;
  }

  /** @param {import("./parts.js").ToolPart} part */
  applyPart(part) {
    const name = part.toolName ?? part.type.replace(/^tool-/, "");
    const address = this.#addresses.get(name);
    if (!address || part.state === "output-available") return;
    const key = canonical([name, part.toolCallId, part.input]);
    const seen = this.#parts.get(key) ?? this.#parts.set(key, { order: ++this.#order, ran: false, states: new Set() });
    if (seen.ran || seen.states.has(part.state)) return;
    seen.states.add(part.state);
    const update = { callId: part.toolCallId, order: seen.order, tool: address.tool, ...hintOf(part) };
    this.#host.component(address.component).apply(update);
  }

  /**
   * @param {Address} address
   * @param {unknown} input
   * @param {string} callId
   * @param {AbortSignal} signal
   */
  async #run(address, input, callId, signal) {
    const component = this.#host.component(address.component);
    const tool = component.tool(address.tool);
    if (!tool) return toldOf(known("out-of-scope"));
    const key = canonical([modelName(address), callId, input]);
    const announced = this.#parts.get(key);
    const order = announced && !announced.ran && !announced.states.has("output-denied") ? announced.order : ++this.#order;
    this.#parts.set(key, { order, ran: true, states: new Set() });
    const call = { callId, order, tool: address.tool };
    component.apply({ ...call, rank: Rank.underWay });
    try {
      const returned = await runTool(address, tool, input, { callId, attempt: 1, signal }, this.#host.authorize);
      const shown = await present(tool, returned);
      const told = tool.projection ? tool.projection(shown.output) : APPLIED;
      if (JSON.stringify(told).length > MAX_PROJECTION_CHARS) throw known("invalid-output", new RangeError("The projection is too large."));
      await component.apply({ ...call, rank: Rank.final, done: { output: returned }, shown });
      return told;
    } catch (error) {
      if (!(error instanceof ToolError) || error.cause) this.#host.report(error);
      await component.apply({ ...call, rank: Rank.final, error: redact(error) });
      return toldOf(error);
    }
  }
}

/** The length of the history tells a turn's steps apart, but one that `prepareStep` shortens gives a length twice. */
function stepCounter() {
  /** The SDK hands all calls of one response the same array. */
  const steps = /** @type {WeakMap<unknown[], number>} */ (new WeakMap());
  let last = 0;
  return (/** @type {any[]} */ messages) => {
    if (!steps.has(messages)) {
      const { role, content } = messages.at(-1) ?? {};
      // A question or an approval begins a request, which may be a repeated one.
      const goesOn = role === "tool" && content.every((/** @type {any} */ part) => part.type === "tool-result");
      steps.set(messages, (last = Math.max(messages.length, goesOn ? last + 1 : 0)));
    }
    return steps.get(messages);
  };
}

/** @param {unknown} error */
function toldOf(error) {
  const { code, message } = redact(error);
  const ran = code === "tool-failed" || code === "invalid-output";
  return { status: "failed", error: { code, message: ran ? `${message} ${MAY_HAVE_HAPPENED}` : message } };
}
