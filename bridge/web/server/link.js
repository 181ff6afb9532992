/** The caller's side of the protocol: send until the bus answers, since any message may be lost. */

import { randomBytes } from "node:crypto";

import { BusUnavailable, ToolbusError } from "./errors.js";

/**
 * @typedef {Record<string, any>} Message
 * @typedef {object} Conversation
 * @property {(send: number) => Message} message What to send. `send` counts from 1.
 * @property {(answer: Message, send: number) => boolean} isLast
 * @property {AbortSignal | undefined} [signal]
 * @property {string | undefined} [key] The key of the call that may still run if the bus falls silent.
 */

const RESEND_MS = 1000;

export const newId = () => randomBytes(12).toString("hex");

export class Link {
  #connection;
  #app;
  #patience;

  /** @param {import("@nats-io/transport-node").NatsConnection} connection @param {string} app @param {number} patience */
  constructor(connection, app, patience) {
    this.#connection = connection;
    this.#app = app;
    this.#patience = patience;
  }

  /** @param {Message} message @param {string} [answerType] */
  ask(message, answerType = "CallResult") {
    return this.converse("request", { message: () => message, isLast: (answer) => answer.type === answerType });
  }

  /** @param {"call" | "request"} door @param {Conversation} conversation @returns {Promise<Message>} */
  async converse(door, { message, isLast, signal, key }) {
    signal?.throwIfAborted();
    const connection = this.#connection;
    const reply = `toolbus.inbox.app.${this.#app}.${newId()}`;
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    let timer;
    let sends = 0;
    let heardAt = performance.now();
    let onAbort = () => {};
    /** @type {import("@nats-io/transport-node").Subscription | undefined} */
    let answers;
    try {
      return await new Promise((resolve, reject) => {
        /** @param {() => void} step */
        const guarded = (step) => {
          try {
            step();
          } catch (error) {
            reject(error);
          }
        };
        /** @param {number} ms */
        const sendIn = (ms) => {
          clearTimeout(timer);
          timer = setTimeout(guarded, ms, send);
        };
        const send = () => {
          if (performance.now() - heardAt > this.#patience * 1000) throw new BusUnavailable(this.#patience, key);
          const data = JSON.stringify({ v: 1, ...message(++sends) });
          connection.publish(`toolbus.app.${this.#app}.${door}`, data, { reply });
          sendIn(RESEND_MS);
        };
        /** An empty answer is NATS saying that no router listens. @param {string} text */
        const hear = (text) => {
          const answer = text ? JSON.parse(text) : { type: "Retry" };
          if (answer.type === "Retry") return sendIn(Math.min(5 * sends, 200));
          if (answer.type === "Rejected") throw new ToolbusError(answer.message, answer.code);
          heardAt = performance.now();
          if (isLast(answer, sends)) resolve(answer);
        };
        onAbort = () => reject(signal?.reason);
        signal?.addEventListener("abort", onAbort);
        answers = connection.subscribe(reply, {
          callback: (error, received) => (error ? reject(error) : guarded(() => hear(received.string()))),
        });
        send();
      });
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", onAbort);
      answers?.unsubscribe();
    }
  }

  /** Sends what is still buffered, such as a cancel, unless the server is away. */
  async close() {
    const patience = new Promise((resolve) => setTimeout(resolve, 1000).unref());
    await Promise.race([this.#connection.flush().catch(() => {}), patience]);
    await this.#connection.close();
  }
}
