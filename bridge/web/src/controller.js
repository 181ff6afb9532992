import { isFinished } from "./calls.js";
import { Chat } from "./chat.js";
import { Component, Rank } from "./component.js";
import { Connection, mayPass, Refusal } from "./connection.js";
import { known, redact, ToolError } from "./failure.js";
import { LocalTools } from "./local.js";
import { hintOf, PartLedger } from "./parts.js";
import { Runner } from "./runner.js";
import { runTool } from "./tool.js";
import { newest } from "./transcript.js";
import { reach, unbroken } from "./turns.js";

/** @import { Call } from "./calls.js" */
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
// About a minute and a half without a network. Then the prompt comes back.
const MAX_ANSWER_TRIES = 40;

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
  #resumes = 0;

  /** The chat's messages as the server has them, for a page without `useChat`, or to keep that one's up to date. */
  chat = new Chat({
    follow: () => this.#bridge().reopen(),
    post: async (messages, trigger, signal) => {
      const body = JSON.stringify({ messages: newest(messages), trigger, manifest: this.manifest() });
      const init = { method: "POST", headers: { "content-type": "application/json" }, body, signal };
      // The event stream brings the reply.
      const { response, close } = await this.#openTurn(this.#bridge().url("chat"), init, messages);
      close();
      return response.headers.get("x-toolbus-run") ?? undefined;
    },
    stop: (turn) => this.#stop(turn),
    apply: (part) => this.applyToolPart(part),
    clear: () => this.#components.forEach((component) => component.clear()),
    report: (error) => this.#report(error),
  });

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
      if (online === now) return;
      this.chat.feed.mark(now);
      this.#tell(this.#options.onConnection, (online = now));
    };
    connection.follow(life.signal, {
      turns: this.chat.feed.known,
      event: (name, data) => {
        if (name === "call") runner.notice(this.#hear(data));
        else this.chat.feed.hear(name, data);
        if (name === "ready") mark(true);
      },
      dropped: (error) => {
        // A missing token may pass, as when the host restarts, but is more often a mistake in the page.
        const noToken = error instanceof ToolError && error.code === "no-token";
        if (online !== false && (noToken || !mayPass(error))) this.#report(error);
        mark(false);
      },
    });
    return () => {
      life.abort();
      if (this.#runner !== runner) return;
      this.#runner = undefined;
      this.chat.feed.mark(false);
    };
  }

  /**
   * For `new DefaultChatTransport(controller.transportOptions())`. It adds the token and the manifest, sends a request
   * until it arrives, picks up a stream that breaks or falls silent, and carries `stop()` to the server.
   */
  transportOptions() {
    const connection = this.#bridge();
    return {
      api: connection.url("chat"),
      fetch: /** @type {typeof fetch} */ ((url, init) => this.#fetchTurn(url, init)),
      /** @param {{ messages: unknown[], messageId?: string, trigger?: string }} request */
      prepareSendMessagesRequest: ({ messages, messageId, trigger }) => ({
        body: { messages: newest(messages), messageId, trigger, manifest: this.manifest() },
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

  /**
   * Approve as the end user. Like the three below, it is sent again until it arrives, and rejects with a `ToolError`.
   * @param {string} id That of a call, or of an approval that a flow waits for.
   * @param {{ input?: unknown }} [options] With `input`, the tool gets that whole input instead.
   */
  approve = (id, { input } = {}) => this.#act(id, "approve", { input });

  /**
   * @param {string} id
   * @param {{ message?: string }} [options] The model is told `message`.
   */
  deny = (id, { message } = {}) => this.#act(id, "deny", { message });

  /**
   * Answer a question that a flow waits for.
   * @param {string} id
   * @param {unknown} value
   */
  reply = (id, value) => this.#act(id, "reply", { value });

  /** @param {string} callId */
  cancel = (callId) => this.#act(callId, "cancel", {});

  /**
   * @param {string} id
   * @param {string} action
   * @param {object} body
   */
  async #act(id, action, body) {
    const sent = this.#bridge().insist(`calls/${encodeURIComponent(id)}/${action}`, body, MAX_ANSWER_TRIES, {});
    return this.#hearOutcome(await this.chat.feed.answer(id, sent));
  }

  /** @param {Call} call */
  #hearOutcome(call) {
    // The stream may be further on by now, and tells the steps on the way in their order.
    return isFinished(call) ? this.#hear(call) : call;
  }

  /**
   * @param {RequestInfo | URL} url
   * @param {RequestInit} [init]
   */
  async #fetchTurn(url, init = {}) {
    const posted = typeof init.body === "string" ? (JSON.parse(init.body).messages ?? []) : [];
    try {
      const stream = await this.#openTurn(url, init, posted);
      if (stream.response.status !== 204) return unbroken(this.#bridge(), stream, posted, init.signal ?? undefined);
      stream.close();
      return new Response(null, { status: 204 });
    } catch (error) {
      if (error instanceof Refusal) return new Response(error.body, { status: error.status });
      throw error;
    }
  }

  /**
   * Start or resume a turn. From then on, `init.signal` stops it.
   * @param {RequestInfo | URL} url
   * @param {RequestInit} init
   * @param {{ id?: string, role?: string }[]} posted
   */
  async #openTurn(url, { signal, ...init }, posted) {
    const resumes = posted.length ? undefined : ++this.#resumes;
    // The same turn may be posted again, and its new run is not to be stopped.
    await this.#stopping;
    signal?.throwIfAborted();
    const [runner, opening] = [this.#runner, reach(this.#bridge(), url, init, signal ?? undefined)];
    const stop = async () => {
      await new Promise((resolve) => setTimeout(resolve));
      // `useChat` also aborts when it unmounts or resumes anew. If the controller disconnects too, the user has only left.
      const meant = (!runner || runner === this.#runner) && (!resumes || resumes === this.#resumes);
      const stream = await opening.catch(() => undefined);
      stream?.close();
      const turn = meant && (stream ? stream.response.headers.get("x-toolbus-turn") : await this.#turnOf(posted));
      if (turn) await this.#stop(turn);
    };
    const aborted = new Promise((_, reject) => {
      signal?.addEventListener("abort", () => {
        this.#stopping = stop().catch(this.#report);
        reject(signal.reason);
      });
    });
    return /** @type {Promise<import("./connection.js").Stream>} */ (Promise.race([opening, aborted]));
  }

  /**
   * A request whose answer was lost may have started a turn all the same.
   * @param {{ id?: string, role?: string }[]} posted
   * @returns {Promise<string | undefined>}
   */
  async #turnOf(posted) {
    const asked = posted.findLast(({ role }) => role === "user");
    if (!asked) return undefined;
    /** @type {{ turns: import("./chat.js").Turn[] }} */
    const { turns } = await this.#bridge().insist("turns", undefined, MAX_ANSWER_TRIES, {});
    return turns.findLast(({ question }) => question.id === asked.id)?.turn;
  }

  /** @param {string} turn */
  async #stop(turn) {
    const { calls } = await this.#bridge().insist("stop", { turn }, MAX_ANSWER_TRIES, { keepalive: true });
    calls.forEach((/** @type {Call} */ call) => this.#hearOutcome(call));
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
      if (isFinished(found) ? component.awaits(call.callId) : component.hasOnlyHint(call.callId)) this.#hear(found);
    } catch (error) {
      if (component.hasOnlyHint(call.callId)) component.apply({ ...call, rank: Rank.hintedFailure, error: redact(error) });
    }
  }

  /** @param {Call} call */
  #hear(call) {
    const { id: callId, order, address, state, approver } = call;
    // A paused flow has an error too, and has not failed.
    const error = isFinished(call) ? call.error : undefined;
    if (address) {
      const done = state === "succeeded" ? { output: call.output ?? null } : undefined;
      this.#component(address.component).apply({
        callId,
        order,
        tool: address.tool,
        rank: state === "unknown" ? Rank.unknown : done || error ? Rank.final : Rank.underWay,
        done,
        error: error && Object.freeze({ code: error.code, message: error.message }),
        approval: state === "awaiting-approval" && approver ? { approver, input: call.input, message: call.approval_message } : undefined,
        flow: state === "waiting" || state === "paused" ? { state, waitingFor: call.waiting_for ?? [] } : undefined,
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
