import { known, ToolError } from "./failure.js";

/**
 * Where a call stands, as the bridge tells it.
 * @typedef {object} Call
 * @property {string} id
 * @property {string} name
 * @property {number} order
 * @property {"awaiting-approval" | "queued" | "running" | "waiting" | "paused" | "succeeded" | "failed" | "denied" | "cancelled" | "unknown"} state
 * @property {unknown} for_model
 * @property {import("./names.js").Address} [address]
 * @property {"worker" | "browser"} [runs]
 * @property {unknown} [output]
 * @property {import("./failure.js").Failure} [error]
 * @property {"principal" | "operator"} [approver]
 * @property {unknown} [input]
 */

/**
 * @typedef {object} BridgeOptions
 * @property {string | URL} url Where the bridge is served or mounted.
 * @property {string | (() => string | Promise<string>)} token A function is asked again when a token nears its end.
 * @property {typeof fetch} [fetch]
 */

const RENEW_EARLY_MS = 30_000;
const LONGEST_PAUSE_MS = 3000;
// The bridge sends something at least every 15 seconds, so a longer silence is a dead connection.
const LONGEST_SILENCE_MS = 40_000;
const WORTH_ANOTHER_TRY = new Set(["unreachable", "no-token", "bus-unavailable", "rate-limited", "internal-error", "request-timeout"]);

/** @param {unknown} error */
export function mayPass(error) {
  return error instanceof ToolError && WORTH_ANOTHER_TRY.has(error.code);
}

/**
 * @param {number} tries
 * @param {AbortSignal} [signal]
 * @returns {Promise<void>}
 */
export function backOff(tries, signal) {
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", done);
      resolve();
    };
    const timer = setTimeout(done, Math.min(100 * 2 ** tries, LONGEST_PAUSE_MS) * (0.5 + Math.random() / 2));
    signal?.addEventListener("abort", done);
  });
}

/** HTTP to a bridge. The token travels only in a header, which is why events are read without `EventSource`. */
export class Connection {
  #options;
  /** @type {Promise<{ text: string, renewAt: number }> | undefined} */
  #token;

  /** @param {BridgeOptions} options */
  constructor(options) {
    if (!options.url || !options.token) throw new TypeError("A bridge needs a url and a token.");
    this.#options = options;
  }

  /** @param {string} path */
  url(path) {
    return `${String(this.#options.url).replace(/\/+$/, "")}/v1/${path}`;
  }

  /**
   * Like `fetch`, with the token. A refused token is renewed once.
   * @param {RequestInfo | URL} url
   * @param {RequestInit} [init]
   */
  fetch = async (url, init = {}) => {
    const send = async () => {
      const headers = new Headers(init.headers);
      headers.set("authorization", `Bearer ${await this.#currentToken()}`);
      return (this.#options.fetch ?? fetch)(url, { ...init, headers });
    };
    const response = await send();
    if (response.status !== 401 || typeof this.#options.token !== "function") return response;
    await response.body?.cancel();
    this.#token = undefined;
    return send();
  };

  /**
   * @param {"GET" | "POST"} method
   * @param {string} path
   * @param {unknown} [body]
   * @param {RequestInit} [init]
   * @returns {Promise<any>}
   */
  async ask(method, path, body, init) {
    const json = body === undefined ? {} : { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
    const response = await this.#open(path, { method, ...json, ...init });
    return response.json().catch((error) => Promise.reject(known("unreachable", error)));
  }

  /**
   * Post what is safe to send twice, and again after a failure that may pass.
   * @param {string} path
   * @param {unknown} body
   * @param {number} maxTries
   * @param {{ keepalive?: boolean, until?: AbortSignal }} options `until` ends the tries, but not one that is under way.
   */
  async insist(path, body, maxTries, { keepalive, until }) {
    for (let tries = 0; ; tries++) {
      try {
        return await this.ask("POST", path, body, { keepalive });
      } catch (error) {
        if (!mayPass(error) || tries === maxTries || until?.aborted) throw error;
        await backOff(tries, until);
      }
    }
  }

  /**
   * Follow the chat's calls until `signal` aborts, and resume after every drop.
   * @param {AbortSignal} signal
   * @param {{ call: (call: Call) => void, ready: () => void, dropped: (error: unknown) => void }} on
   */
  async follow(signal, on) {
    let cursor = "";
    for (let tries = 0; !signal.aborted; ) {
      const stream = new AbortController();
      const stop = () => stream.abort();
      let watchdog = setTimeout(stop, LONGEST_SILENCE_MS);
      const heard = () => {
        clearTimeout(watchdog);
        watchdog = setTimeout(stop, LONGEST_SILENCE_MS);
      };
      signal.addEventListener("abort", stop);
      try {
        /** @type {HeadersInit} */
        const headers = cursor ? { "last-event-id": cursor } : {};
        for await (const { event, id, data } of readEvents(await this.#open("events", { headers, signal: stream.signal }), heard)) {
          if (event === "call") on.call(JSON.parse(data));
          if (event === "ready") {
            tries = 0;
            on.ready();
          }
          cursor = id || cursor;
        }
      } catch (error) {
        if (!signal.aborted) on.dropped(error instanceof ToolError ? error : known("unreachable", error));
      } finally {
        clearTimeout(watchdog);
        signal.removeEventListener("abort", stop);
      }
      if (!signal.aborted) await backOff(tries++, signal);
    }
  }

  /**
   * @param {string} path
   * @param {RequestInit} init
   */
  async #open(path, init) {
    const response = await this.fetch(this.url(path), init).catch((error) => {
      throw error instanceof ToolError ? error : known("unreachable", error);
    });
    if (response.ok) return response;
    // A proxy's error page has no such fields.
    const { code, message } = await response.json().then(Object, () => ({}));
    throw typeof code === "string" && typeof message === "string" ? new ToolError(message, { code }) : known("unreachable");
  }

  async #currentToken() {
    const source = this.#options.token;
    if (typeof source === "string") return source;
    const held = this.#token;
    const token = await held?.catch(() => undefined);
    if (token && Date.now() < token.renewAt) return token.text;
    if (this.#token === held || !this.#token) {
      this.#token = (async () => {
        const text = (await source()).trim();
        // A wrong clock must not renew it for every request. If that is too late, the bridge says so.
        return { text, renewAt: Math.max(expiryOf(text) - RENEW_EARLY_MS, Date.now() + RENEW_EARLY_MS) };
      })();
    }
    return (await this.#token).text;
  }
}

/** @param {string} token */
function expiryOf(token) {
  if (!/^[\w-]+\.[\w-]+\.[\w-]+$/.test(token)) throw known("no-token");
  try {
    return JSON.parse(atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"))).exp * 1000;
  } catch (cause) {
    throw known("no-token", cause);
  }
}

/**
 * The server-sent events of a bridge's response.
 * @param {Response} response
 * @param {() => void} [heard] Called for everything that arrives.
 * @returns {AsyncGenerator<{ event?: string, id?: string, data: string }>}
 */
export async function* readEvents(response, heard) {
  const reader = /** @type {NonNullable<Response["body"]>} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let unread = "", chunk; !(chunk = await reader.read()).done; ) {
      heard?.();
      const blocks = (unread + chunk.value).split("\n\n");
      unread = blocks.pop() ?? "";
      for (const block of blocks) {
        const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
        if ("data" in fields) yield fields;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
