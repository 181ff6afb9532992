// A small client for the AI SDK's message stream, since this page has no build step. With React, `useChat` does this.
import { readEvents } from "./bridge/web/toolbus.js";

const RESULT_STATES = {
  "tool-output-available": "output-available",
  "tool-output-error": "output-error",
  "tool-output-denied": "output-denied",
};
const MAX_TRIES = 8;

/**
 * The tabs share one transcript. It is kept in the Cache API, since a tab may read an outdated localStorage.
 * The calls themselves are on the bus.
 */
export class Chat {
  messages = [];
  /** The last message is not yet answered in full. */
  unfinished = false;
  error = "";
  #key;
  #controller;
  #onChange;
  #channel;
  #writing = false;
  #waiting = false;

  constructor(key, controller, onChange) {
    this.#key = `transcripts/${encodeURIComponent(key)}`;
    this.#controller = controller;
    this.#onChange = onChange;
    this.#channel = new BroadcastChannel(this.#key);
    this.#channel.onmessage = () => this.refresh();
  }

  ask(text) {
    return this.#write(() => {
      this.messages.push({ id: crypto.randomUUID(), role: "user", parts: [{ type: "text", text }] });
      this.unfinished = true;
    });
  }

  answer({ toolCallId }, approved) {
    return this.#write(() => {
      const part = this.messages.at(-1).parts.find((part) => part.toolCallId === toolCallId);
      if (part?.state !== "approval-requested") return;
      Object.assign(part, { state: "approval-responded", approval: { ...part.approval, approved } });
      this.unfinished = !this.awaitsApproval;
    });
  }

  get awaitsApproval() {
    return this.messages.at(-1)?.parts.some((part) => part.state === "approval-requested") ?? false;
  }

  /** If the tab that streams a reply is closed or reloaded, the next one in line posts the turn again. */
  async refresh() {
    const stored = await this.#stored();
    if (this.#writing) return;
    Object.assign(this, stored);
    this.#onChange();
    if (!this.unfinished || this.#waiting) return;
    this.#waiting = true;
    await this.#write(() => (this.#waiting = false));
  }

  /** One tab at a time changes the transcript. */
  #write(change) {
    return navigator.locks.request(this.#key, async () => {
      this.#writing = true;
      try {
        Object.assign(this, await this.#stored());
        change();
        if (this.unfinished) this.error = "";
        await this.#save();
        if (this.unfinished) await this.#finishTurn();
      } finally {
        this.#writing = false;
      }
    });
  }

  async #finishTurn() {
    for (let tries = 1; ; tries++) {
      try {
        this.error = await this.#post();
        break;
      } catch {
        this.error = "The server cannot be reached.";
        if (tries === MAX_TRIES) break;
        await new Promise((resolve) => setTimeout(resolve, 500 * tries));
      }
    }
    this.unfinished = false;
    await this.#save();
  }

  /** Returns the server's refusal, if there is one. Throws if the connection breaks. */
  async #post() {
    const { api, fetch, prepareSendMessagesRequest } = this.#controller.transportOptions();
    const { body } = prepareSendMessagesRequest({ messages: this.messages });
    const headers = { "content-type": "application/json" };
    const response = await fetch(api, { method: "POST", headers, body: JSON.stringify(body) });
    if (!response.ok) return (await response.json()).message;
    const texts = new Map();
    for await (const { data } of readEvents(response)) {
      const chunk = JSON.parse(data);
      if (chunk.type === "error") return JSON.parse(chunk.errorText).message;
      if (chunk.type === "finish") return "";
      this.#take(chunk, texts);
      if (chunk.type.endsWith("-delta")) this.#onChange();
      else await this.#save();
    }
    throw new Error("The stream ended early.");
  }

  #take(chunk, texts) {
    if (chunk.type === "start" && this.messages.at(-1).role === "user") {
      this.messages.push({ id: chunk.messageId, role: "assistant", parts: [] });
    }
    const { parts } = this.messages.at(-1);
    const { type, id, toolCallId, toolName, input, output, errorText, providerMetadata } = chunk;
    const call = toolCallId && parts.findLast((part) => part.toolCallId === toolCallId);
    if (type === "start-step") parts.push({ type: "step-start" });
    else if (/^(text|reasoning)-start$/.test(type)) parts.push(texts.set(id, { type: type.split("-")[0], text: "" }).get(id));
    else if (texts.has(id)) Object.assign(texts.get(id), { text: texts.get(id).text + (chunk.delta ?? ""), providerMetadata });
    else if (type === "tool-approval-request") Object.assign(call, { state: "approval-requested", approval: { id: chunk.approvalId } });
    else if (type in RESULT_STATES) {
      Object.assign(call, { state: RESULT_STATES[type], output, errorText, resultProviderMetadata: providerMetadata });
    } else if (type === "tool-input-available") {
      parts.push({ type: "dynamic-tool", state: "input-available", toolCallId, toolName, input, callProviderMetadata: providerMetadata });
    }
  }

  async #stored() {
    return (await (await caches.open("shop")).match(this.#key))?.json();
  }

  async #save() {
    await (await caches.open("shop")).put(this.#key, Response.json(this));
    this.#channel.postMessage("changed");
    this.#onChange();
  }
}
