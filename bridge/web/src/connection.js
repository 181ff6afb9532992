import { known, ToolError } from "./failure.js";

/** @typedef {{ event?: string, id?: string, data: string }} ServerEvent */
/** @typedef {{ response: Response, events: AsyncGenerator<ServerEvent>, close: () => void }} Stream */

/**
 * @typedef {object} BridgeOptions
 * @property {string | URL} url Where the bridge is served or mounted.
 * @property {string | (() => string | Promise<string>)} token A function is asked again when a token nears its end.
 * @property {typeof fetch} [fetch]
 */

const RENEW_EARLY_MS = 30_000;
const LONGEST_PAUSE_MS = 3000;
// Until a bridge has said how often it sends something.
const FIRST_SILENCE_MS = 10_000;
const SILENCES_MISSED = 2.5;
const SLOWEST_UPLOAD_CHARS_PER_MS = 10;
const MOST_PATIENCE = 4;
const WORTH_ANOTHER_TRY = new Set(["unreachable", "no-token", "bus-unavailable", "rate-limited", "internal-error", "request-timeout"]);

/** The bridge's own no. `body` is its JSON text. */
export class Refusal extends ToolError {
  /**
   * @param {{ code: string, message: string }} problem
   * @param {number} status
   */
  constructor({ code, message }, status) {
    super(message, { code });
    this.status = status;
    this.body = JSON.stringify({ code, message });
  }
}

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
      globalThis.removeEventListener?.("online", done);
      resolve();
    };
    const timer = setTimeout(done, Math.min(100 * 2 ** tries, LONGEST_PAUSE_MS) * (0.5 + Math.random() / 2));
    signal?.addEventListener("abort", done);
    globalThis.addEventListener?.("online", done);
    if (signal?.aborted) done();
  });
}

/** HTTP to a bridge. The token travels only in a header, which is why events are read without `EventSource`. */
export class Connection {
  #options;
  /** @type {Promise<{ text: string, renewAt: number }> | undefined} */
  #token;
  /** A longer silence is a dead connection. */
  #silence = FIRST_SILENCE_MS;
  /** @type {AbortController | undefined} */
  #following;
  #awaitsToken = false;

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
   * @param {number} [patience] In milliseconds.
   * @returns {Promise<any>}
   */
  async ask(method, path, body, init, patience = FIRST_SILENCE_MS) {
    const json = body === undefined ? {} : { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
    const watchdog = new Watchdog(init?.signal, patience + uploadTime(json));
    try {
      const response = await this.#open(this.url(path), { method, ...json, ...init, signal: watchdog.signal });
      return await response.json().catch((error) => Promise.reject(known("unreachable", error)));
    } finally {
      watchdog.end();
    }
  }

  /**
   * Send what is safe to send twice, and again after a silence or a failure that may pass. Without a body it is a GET.
   * @param {string} path
   * @param {unknown} body
   * @param {number} maxTries
   * @param {{ keepalive?: boolean, until?: AbortSignal }} options `until` ends the tries, but not one that is under way.
   */
  async insist(path, body, maxTries, { keepalive, until }) {
    for (let tries = 0; ; tries++) {
      try {
        return await this.ask(body === undefined ? "GET" : "POST", path, body, { keepalive }, this.#patience(tries));
      } catch (error) {
        if (!mayPass(error) || tries === maxTries || until?.aborted) throw error;
        await backOff(tries, until);
      }
    }
  }

  /**
   * Open an event stream, which fails when it falls silent or the browser goes offline. Close it when done.
   * @param {RequestInfo | URL} url
   * @param {RequestInit} init
   * @param {number} tries How many have failed before this one.
   * @returns {Promise<Stream>}
   */
  async stream(url, init, tries) {
    const watchdog = new Watchdog(init.signal, this.#patience(tries) + uploadTime(init));
    globalThis.addEventListener?.("offline", watchdog.end, { signal: watchdog.signal });
    try {
      const response = await this.#open(url, { ...init, signal: watchdog.signal });
      this.#silence = Number(response.headers.get("x-toolbus-keep-alive")) * 1000 * SILENCES_MISSED || this.#silence;
      const heard = () => watchdog.allow(this.#silence);
      heard();
      return { response, events: readEvents(response, heard), close: watchdog.end };
    } catch (error) {
      watchdog.end();
      throw error;
    }
  }

  /**
   * Follow the chat's events until `signal` aborts, and resume after every drop.
   * @param {AbortSignal} signal
   * @param {{ turns: () => string | undefined, event: (name: string, data: any) => void, dropped: (error: unknown) => void }} on
   */
  async follow(signal, on) {
    let cursor = "";
    signal.addEventListener("abort", () => this.reopen());
    for (let tries = 0; !signal.aborted; ) {
      const own = (this.#following = new AbortController());
      /** @type {Stream | undefined} */
      let stream;
      try {
        /** @type {HeadersInit} */
        const headers = cursor ? { "last-event-id": cursor } : {};
        const turns = on.turns();
        const path = turns === undefined ? "events" : `events?${new URLSearchParams({ turns })}`;
        stream = await this.stream(this.url(path), { headers, signal: own.signal }, tries);
        for await (const { event = "", id, data } of stream.events) {
          if (event === "ready") tries = 0;
          on.event(event, JSON.parse(data));
          cursor = id || cursor;
        }
      } catch (error) {
        if (!own.signal.aborted) on.dropped(error instanceof ToolError ? error : known("unreachable", error));
      } finally {
        stream?.close();
      }
      if (!own.signal.aborted) await backOff(tries++, own.signal);
    }
  }

  /** Have `follow` open its stream anew. */
  reopen() {
    this.#following?.abort();
  }

  /** A server that is only slow gets longer at each try. @param {number} tries */
  #patience(tries) {
    return this.#silence * Math.min(1 + tries, MOST_PATIENCE);
  }

  /**
   * @param {RequestInfo | URL} url
   * @param {RequestInit & { signal: AbortSignal }} init
   */
  async #open(url, init) {
    const { signal } = init;
    // The request for a token may hang too, and takes no signal.
    const givenUp = new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
    /** @type {Response} */
    const response = await Promise.race([this.fetch(url, init), givenUp]).catch((error) => {
      if (signal.aborted && this.#awaitsToken) this.#token = undefined;
      throw error instanceof ToolError ? error : known("unreachable", error);
    });
    if (response.ok) return response;
    // A proxy's error page has no such fields.
    const { code, message } = await response.json().then(Object, () => ({}));
    if (typeof code === "string" && typeof message === "string") throw new Refusal({ code, message }, response.status);
    throw known(response.status === 413 ? "too-large" : "unreachable");
  }

  async #currentToken() {
    const source = this.#options.token;
    if (typeof source === "string") return source;
    const held = this.#token;
    const token = await held?.catch(() => undefined);
    if (token && Date.now() < token.renewAt) return token.text;
    if (this.#token === held || !this.#token) {
      this.#token = (async () => {
        this.#awaitsToken = true;
        const text = (await source()).trim();
        this.#awaitsToken = false;
        // A wrong clock must not renew it for every request. If that is too late, the bridge says so.
        return { text, renewAt: Math.max(expiryOf(text) - RENEW_EARLY_MS, Date.now() + RENEW_EARLY_MS) };
      })();
    }
    return (await this.#token).text;
  }
}

/** Aborts a request that has been silent for too long. */
class Watchdog {
  #abort = new AbortController();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;
  signal = this.#abort.signal;

  /**
   * @param {AbortSignal | null | undefined} outer
   * @param {number} milliseconds
   */
  constructor(outer, milliseconds) {
    outer?.addEventListener("abort", this.end, { signal: this.signal });
    if (outer?.aborted) this.end();
    this.allow(milliseconds);
  }

  /** @param {number} milliseconds */
  allow(milliseconds) {
    clearTimeout(this.#timer);
    if (!this.signal.aborted) this.#timer = setTimeout(this.end, milliseconds);
  }

  end = () => {
    clearTimeout(this.#timer);
    this.#abort.abort();
  };
}

/** @param {{ body?: unknown }} init */
function uploadTime({ body }) {
  return typeof body === "string" ? body.length / SLOWEST_UPLOAD_CHARS_PER_MS : 0;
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
 * @returns {AsyncGenerator<ServerEvent>}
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
