import { Component, Rank } from "./component.js";
import { Connection, mayPass } from "./connection.js";
import { known, redact, ToolError } from "./failure.js";
import { LocalTools } from "./local.js";
import { hintOf, PartLedger } from "./parts.js";
import { Runner } from "./runner.js";
import { runTool } from "./tool.js";
import { newest } from "./transcript.js";

/** @import { Call } from "./connection.js" */
/** @import { Failure } from "./failure.js" */
/** @import { ToolPart } from "./parts.js" */

/** @typedef {{ version: string, components: { id: string, tools: string[] }[] }} Manifest */

/**
 * @typedef {object} ControllerOptions
 * @property {string} [version] The manifest's version, which the server's catalog may insist on.
 * @property {import("./connection.js").BridgeOptions} [bridge] Leave it out to run a model in this page, with `tools()`.
 * @property {import("./tool.js").Authorize} [authorize] Required without a bridge. With one, the server's policy has its say first.
 * @property {(error: unknown) => void} [onError] Gets the raw causes of what fails in this page. By default they go to the console.
 * @property {(call: Call) => void} [onCall] Hears of every call of the chat, perhaps more than once.
 * @property {(online: boolean) => void} [onConnection] Hears when the event stream is lost or back.
 */

const MAX_COMPONENTS = 64;
const MAX_TOOLS = 256;
const MAX_ID_CHARS = 200;
const MAX_STOP_TRIES = 5;

/** The components of one page in one chat. Making one has no side effects, so it may be made while rendering. */
export class Controller {
  /** @type {Map<string, Component>} */
  #components = new Map();
  #ledger = new PartLedger();
  #options;
  #connection;
  #local;
  /** @type {Runner | undefined} */
  #runner;
  /** @type {Promise<unknown> | undefined} */
  #stopping;

  /** @param {ControllerOptions} options */
  constructor(options) {
    const { bridge, authorize } = (this.#options = options);
    if (bridge) this.#connection = new Connection(bridge);
    else if (authorize) this.#local = new LocalTools({ component: (id) => this.#component(id), authorize, report: this.#report });
    else throw new TypeError("A controller needs a bridge, or else an authorize function.");
  }

  /**
   * Offer a component's tools to the model. Each instance has an id of its own.
   * @param {string} id
   * @param {Record<string, import("./tool.js").ComponentTool>} tools By key.
   * @returns {() => void} Unmounts it.
   */
  mount(id, tools) {
    const [keys, mounted] = [Object.keys(tools), this.manifest().components];
    if (![id, ...keys].every((text) => typeof text === "string" && text && [...text].length <= MAX_ID_CHARS)) {
      throw new RangeError(`A component's id and a tool's key have 1 to ${MAX_ID_CHARS} characters.`);
    }
    if (mounted.some((other) => other.id === id)) throw new Error(`A component with the id "${id}" is already mounted.`);
    if (mounted.length >= MAX_COMPONENTS || mounted.flatMap((other) => other.tools).length + keys.length > MAX_TOOLS) {
      throw new RangeError(`A page holds at most ${MAX_COMPONENTS} components and ${MAX_TOOLS} tools.`);
    }
    const component = this.#component(id);
    const own = (component.tools = { ...tools });
    component.refresh();
    this.#runner?.takeOffers();
    return () => {
      if (component.tools === own) component.tools = undefined;
    };
  }

  /**
   * A component's snapshot, for `useSyncExternalStore`. It may be asked for before the component is mounted.
   * @template [Props=any]
   * @param {string} id
   * @returns {import("./component.js").Store<Props>}
   */
  store(id) {
    return this.#component(id).store;
  }

  /** @returns {Manifest} The addresses that are mounted, and nothing else. */
  manifest() {
    const components = [...this.#components]
      .flatMap(([id, { tools }]) => (tools ? [{ id, tools: Object.keys(tools).sort() }] : []))
      .sort((one, other) => (one.id < other.id ? -1 : 1));
    return { version: this.#options.version ?? "1", components };
  }

  /**
   * Follow the chat's calls, and run those that are for a browser.
   * @returns {() => void} Disconnects.
   */
  connect() {
    const [connection, life] = [this.#bridge(), new AbortController()];
    if (this.#runner) throw new Error("This controller is already connected.");
    const runner = (this.#runner = new Runner(connection, life.signal, {
      handlerOf: ({ address }) => {
        const tool = address && this.#components.get(address.component)?.tool(address.tool);
        return tool && ((input, context) => runTool(address, tool, input, context, this.#options.authorize));
      },
      hear: (call) => void this.#hear(call),
      report: this.#report,
    }));
    /** @type {boolean | undefined} */
    let online;
    const mark = (/** @type {boolean} */ now) => {
      if (online !== now) this.#tell(this.#options.onConnection, (online = now));
    };
    connection.follow(life.signal, {
      call: (call) => runner.notice(this.#hear(call)),
      ready: () => mark(true),
      dropped: (error) => {
        // A missing token may pass, as when the host restarts, but is more often a mistake in the page.
        const noToken = error instanceof ToolError && error.code === "no-token";
        if (online !== false && (noToken || !mayPass(error))) this.#report(error);
        mark(false);
      },
    });
    return () => {
      life.abort();
      if (this.#runner === runner) this.#runner = undefined;
    };
  }

  /** For `new DefaultChatTransport(controller.transportOptions())`. It adds the token and the manifest, and carries `stop()` to the bus. */
  transportOptions() {
    const connection = this.#bridge();
    return {
      api: connection.url("chat"),
      fetch: /** @type {typeof fetch} */ ((url, init) => this.#postTurn(url, init)),
      /** @param {{ messages: unknown[], messageId?: string }} request */
      prepareSendMessagesRequest: ({ messages, messageId }) => ({
        body: { messages: newest(messages), messageId, manifest: this.manifest() },
      }),
    };
  }

  /**
   * For `useChat`'s `onToolCall`. It runs nothing, since that fires before any approval: it publishes `loading`.
   * @type {(options: { toolCall: { toolCallId: string, toolName: string, input: unknown } }) => void}
   */
  handleToolCall = ({ toolCall }) => {
    const { toolCallId, toolName, input, providerMetadata } = /** @type {any} */ (toolCall);
    const part = { type: "dynamic-tool", state: "input-available", toolCallId, toolName, input };
    this.applyToolPart(Object.assign(part, { callProviderMetadata: providerMetadata }));
  };

  /**
   * Take any part of a message, as often as you like. A part that contradicts an earlier one changes nothing.
   * @type {(part: { type: string }) => Failure | undefined} Returns `adapter-failed` for such a part.
   */
  applyToolPart = (given) => {
    const part = /** @type {ToolPart} */ (given);
    if (typeof part.toolCallId !== "string" || part.state === "input-streaming") return;
    if (this.#local) return void this.#local.applyPart(part);
    const { address, order } = part.callProviderMetadata?.toolbus ?? {};
    const component = this.#components.get(address?.component);
    if (!component || typeof order !== "number") return;
    const news = this.#ledger.record(part);
    if (news === "conflict") return redact(known("adapter-failed"));
    if (news === "replay") return;
    const call = { callId: part.toolCallId, order, tool: address.tool };
    component.apply({ ...call, ...hintOf(part) });
    // Props never come from a transcript. Waiting a moment spares a request for each old part of a restored one.
    if (part.state.startsWith("output-")) queueMicrotask(() => this.#catchUp(component, call));
  };

  /**
   * The mounted tools for the AI SDK, when the model runs in this page. Make them anew for each turn.
   * @param {{ turn?: string }} [options] Tools that are made with the same `turn` share their replays.
   */
  tools({ turn } = {}) {
    if (!this.#local) throw new Error("With a bridge, the server gives the model its tools.");
    const addresses = this.manifest().components.flatMap(({ id, tools }) => tools.map((tool) => ({ component: id, tool })));
    return this.#local.tools(addresses, turn);
  }

  /** @param {string} callId Approve as the end user. Rejects with a `ToolError`. */
  approve = (callId) => this.#act(callId, "approve");

  /** @param {string} callId */
  deny = (callId) => this.#act(callId, "deny");

  /** @param {string} callId */
  cancel = (callId) => this.#act(callId, "cancel");

  /**
   * @param {string} callId
   * @param {string} action
   */
  async #act(callId, action) {
    return this.#hearOutcome(await this.#bridge().ask("POST", `calls/${encodeURIComponent(callId)}/${action}`));
  }

  /** @param {Call} call */
  #hearOutcome(call) {
    // The stream may be further on by now, and tells the steps on the way in their order.
    return call.error || call.state === "succeeded" ? this.#hear(call) : call;
  }

  /**
   * @param {RequestInfo | URL} url
   * @param {RequestInit} [init]
   */
  async #postTurn(url, init) {
    // The same turn may be posted again, and its new calls are not to be cancelled.
    await this.#stopping;
    const runner = this.#runner;
    const response = await this.#bridge().fetch(url, init);
    const turn = response.headers.get("x-toolbus-turn");
    // `useChat` also stops when it unmounts. If the controller disconnects with it, the user has only left, as in a reload.
    const stop = () => queueMicrotask(() => void (turn && (!runner || runner === this.#runner) && this.#stop(turn)));
    init?.signal?.addEventListener("abort", stop, { once: true });
    return response;
  }

  /** @param {string} turn */
  #stop(turn) {
    const asked = this.#bridge().insist("stop", { turn }, MAX_STOP_TRIES, { keepalive: true });
    this.#stopping = asked.then(({ calls }) => calls.forEach((/** @type {Call} */ call) => this.#hearOutcome(call)), this.#report);
  }

  /**
   * @param {Component} component
   * @param {{ callId: string, order: number, tool: string }} call
   */
  async #catchUp(component, call) {
    if (!component.awaits(call.callId)) return;
    try {
      /** @type {Call} */
      const found = await this.#bridge().ask("GET", `calls/${encodeURIComponent(call.callId)}`);
      if (component.awaits(call.callId)) this.#hear(found);
    } catch (error) {
      component.apply({ ...call, rank: Rank.hintedFailure, error: redact(error) });
    }
  }

  /** @param {Call} call */
  #hear(call) {
    const { id: callId, order, address, state, error, approver } = call;
    if (address) {
      const done = state === "succeeded" ? { output: call.output ?? null } : undefined;
      this.#component(address.component).apply({
        callId,
        order,
        tool: address.tool,
        rank: state === "unknown" ? Rank.unknown : done || error ? Rank.final : Rank.underWay,
        done,
        error: error && Object.freeze({ code: error.code, message: error.message }),
        approval: state === "awaiting-approval" && approver ? { approver, input: call.input } : undefined,
      });
    }
    this.#tell(this.#options.onCall, call);
    return call;
  }

  /** @param {string} id */
  #component(id) {
    const component = this.#components.get(id) ?? new Component(this.#report);
    this.#components.set(id, component);
    return component;
  }

  #bridge() {
    if (!this.#connection) throw new Error("This controller has no bridge.");
    return this.#connection;
  }

  /**
   * @template Value
   * @param {((value: Value) => void) | undefined} callback
   * @param {Value} value
   */
  #tell(callback, value) {
    try {
      callback?.(value);
    } catch (error) {
      this.#report(error);
    }
  }

  /** @type {(error: unknown) => void} */
  get #report() {
    return (error) => {
      try {
        (this.#options.onError ?? console.error)(error);
      } catch (failure) {
        console.error(failure);
      }
    };
  }
}
