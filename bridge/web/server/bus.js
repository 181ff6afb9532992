import { readFile } from "node:fs/promises";
import { join } from "node:path";

import { connect as connectToNats } from "@nats-io/transport-node";

import { erase } from "./erasure.js";
import { ToolbusError } from "./errors.js";
import { readLimits } from "./limits.js";
import { Link } from "./link.js";
import { Session, sendSignal } from "./session.js";

/** @typedef {{urls: string[], user: string, password: string, app?: string, tls_ca?: string}} Credentials */

/** Made by `connect`. Keep one for the life of the process. */
export class Bus {
  #link;

  /** @param {Link} link */
  constructor(link) {
    this.#link = link;
  }

  /**
   * One chat or agent run. `tools` is the scope: a call to any other tool is refused.
   * @param {string} id @param {import("./session.js").SessionOptions} options
   */
  session(id, options) {
    return new Session(this.#link, id, options);
  }

  /**
   * The limits that have a `per`, in order of name, each with this app's fullest counts.
   * @param {object} [options]
   * @param {string} [options.name] Only this limit.
   * @param {string} [options.per] Only the count for this value of `per`, even if it is empty.
   * @param {number} [options.top] How many counts of each limit, up to 100.
   */
  limits(options = {}) {
    return readLimits(this.#link, options);
  }

  /**
   * Erase a principal's calls and artifacts, and cancel those that are unfinished. This cannot be undone.
   * @param {object} options
   * @param {string} options.principal
   * @param {string} options.by Who asked, for the record.
   * @param {boolean} [options.wait] Return when the cancelled calls have ended and the bytes have left every file.
   */
  erase(options) {
    return erase(this.#link, options);
  }

  /**
   * Give a flow the value that it waits for, or will. The same `key` counts once, so pass a webhook's delivery id.
   * @param {string} callId @param {string} name @param {unknown} [value] @param {{key?: string | undefined}} [options]
   */
  signal(callId, name, value = null, { key } = {}) {
    return sendSignal(this.#link, { call_id: callId, name }, value, key);
  }

  close() {
    return this.#link.close();
  }
}

/**
 * Connect by the options, else TOOLBUS_URL and TOOLBUS_CREDS, else to the `toolbus dev` of TOOLBUS_DIR.
 * @param {object} [options]
 * @param {string} [options.url]
 * @param {string | Credentials} [options.creds] An app's credentials, or the path of their file.
 * @param {number} [options.unavailableAfter] Seconds of silence before BusUnavailable.
 */
export async function connect({ url, creds, unavailableAfter } = {}) {
  const { env } = process;
  const source = creds || env.TOOLBUS_CREDS || join(env.TOOLBUS_DIR || ".toolbus", "creds", "dev-app.json");
  const { urls, user, password, app, tls_ca: ca } = typeof source === "string" ? await readCredentials(source) : source;
  if (!app) throw new ToolbusError(`The credentials of ${user} are not an app's.`);
  const servers = (url || env.TOOLBUS_URL || urls.join()).split(",").map((part) => part.trim());
  try {
    const connection = await connectToNats({
      servers,
      user,
      pass: password,
      name: user,
      ...(ca && { tls: { ca } }),
      maxReconnectAttempts: -1,
      ignoreAuthErrorAbort: true,
      reconnectTimeWait: 250,
      pingInterval: 2000,
      maxPingOut: 3,
    });
    return new Bus(new Link(connection, app, unavailableAfter ?? (Number(env.TOOLBUS_UNAVAILABLE_AFTER) || 60)));
  } catch (error) {
    // A URL may hold a password.
    const places = servers.map((server) => server.split("@").at(-1)).join(", ");
    throw new ToolbusError(`Cannot connect to NATS at ${places} as ${user}: ${/** @type {Error} */ (error).message}.`);
  }
}

/** @param {string} path @returns {Promise<Credentials>} */
async function readCredentials(path) {
  const bytes = await readFile(path).catch((error) => {
    const advice = "Run `toolbus dev` here, or set TOOLBUS_DIR or TOOLBUS_CREDS.";
    throw new ToolbusError(`Cannot read the credentials in ${path} (${error.code}). ${advice}`);
  });
  try {
    return JSON.parse(new TextDecoder().decode(bytes));
  } catch {
    // The parser's own message quotes the file.
    throw new ToolbusError(`${path} is not a toolbus credentials file in UTF-8.`);
  }
}
