import { promptsOf } from "./calls.js";
import { redact } from "./failure.js";
import { canonical } from "./memory.js";

/** @import { Call } from "./calls.js" */
/** @import { Failure } from "./failure.js" */

/** @typedef {{ type: string, [field: string]: any }} Part */
/** @typedef {{ id: string, role: "user" | "assistant", parts: Part[] }} Message A `UIMessage` of the AI SDK. */

/**
 * @typedef {object} ChatSnapshot
 * @property {Message[]} messages
 * @property {Record<string, Call>} calls Where the call of each tool part stands, by its `toolCallId`.
 * @property {"loading" | "ready" | "submitted" | "streaming" | "awaiting-approval"} status That of the latest turn.
 * @property {boolean} live While this is false, the rest may be out of date.
 * @property {string[]} answering The ids of approvals and questions whose answers are on their way.
 * @property {Failure} [error] Why the latest question was refused, or its turn failed.
 */

/**
 * @typedef {object} Turn
 * @property {string} run
 * @property {string} turn
 * @property {"running" | "awaiting-approval" | "finished" | "stopped" | "failed"} state
 * @property {Message} question
 * @property {Message} reply
 * @property {Call[]} calls
 * @property {Failure} [error]
 * @property {string} [draft]
 * @property {boolean} [final]
 */

/**
 * @typedef {object} ChatHost
 * @property {() => void} follow Have the event stream carry turns.
 * @property {(messages: Message[], trigger: string, signal: AbortSignal) => Promise<string | undefined>} post Gives the run.
 * @property {(turn: string) => Promise<unknown>} stop
 * @property {(part: Part) => unknown} apply
 * @property {() => void} clear Have the components forget their data.
 * @property {(error: unknown) => void} report
 */

/** The chat as the server has it. It is the same in every tab and browser, and the page stores nothing. */
export class Chat {
  /** @type {string[] | undefined} */
  #runs;
  /** @type {Map<string, Turn>} */
  #turns = new Map();
  /** By run: the words of a draft that are shown, and those that this connection has brought. */
  #drafts = /** @type {Map<string, { id?: string, shown: Part[], heard: Part[] }>} */ (new Map());
  /** @type {{ question: Message, abort: AbortController, run?: string } | undefined} */
  #asking;
  /** @type {Set<string>} */
  #answering = new Set();
  /** @type {Failure | undefined} */
  #refusal;
  #loaded = false;
  #live = false;
  #followed = false;
  /** @type {Set<() => void>} */
  #listeners = new Set();
  /** @type {ChatSnapshot} */
  #snapshot = Object.freeze({ messages: [], calls: {}, status: "loading", live: false, answering: [] });
  #host;

  /** @param {ChatHost} host */
  constructor(host) {
    this.#host = host;
  }

  /** @type {(listener: () => void) => () => void} For `useSyncExternalStore`. The first one starts to load the chat. */
  subscribe = (listener) => {
    const own = () => listener();
    this.#listeners.add(own);
    if (!this.#followed) {
      this.#followed = true;
      this.#host.follow();
    }
    return () => void this.#listeners.delete(own);
  };

  getSnapshot = () => this.#snapshot;

  /**
   * Ask a question. It is sent until the server has it.
   * @param {string | Part[]} question A text, or the text and file parts of a message.
   * @returns {Promise<boolean>} False if it was not taken: the chat is loading or answering, or `error` says why.
   */
  send = (question) => {
    const id = Array.from(crypto.getRandomValues(new Uint32Array(4)), (word) => word.toString(36)).join("");
    const parts = typeof question === "string" ? [{ type: "text", text: question }] : question;
    return this.#post([...this.#snapshot.messages, { id, role: "user", parts }], "submit-message");
  };

  /** Have the latest answer written anew, as after an error. Its calls are not made again. */
  regenerate = () => {
    const { messages } = this.#snapshot;
    return this.#post(messages.slice(0, messages.findLastIndex(({ role }) => role === "user") + 1), "regenerate-message");
  };

  /** End the latest turn, in whichever tab it was asked. Its unfinished calls are cancelled, as far as that is safe. */
  stop = async () => {
    const turn = this.#shown().at(-1);
    if (this.#asking) this.#asking.abort.abort();
    else if (turn) await this.#host.stop(turn.turn);
  };

  /**
   * Bring `useChat`'s messages up to date with what has happened elsewhere. Older ones than the server has are kept.
   * @template {{ id: string, parts: any[] }} Own
   * @param {Own[]} messages
   * @returns {Own[]} The same array, if nothing is new.
   */
  merge = (messages) => {
    const stored = /** @type {Own[]} */ (/** @type {unknown} */ (this.#snapshot.messages));
    const [own, ids] = [new Map(messages.map((each) => [each.id, each])), new Set(stored.map(({ id }) => id))];
    const rest = messages.filter(({ id }) => !ids.has(id) && !this.#gone.has(id));
    const firstShared = messages.findIndex(({ id }) => ids.has(id));
    const older = rest.filter((each) => firstShared < 0 || messages.indexOf(each) < firstShared);
    const merged = [...older, ...stored.map((each) => withAnswers(each, own.get(each.id))), ...rest.slice(older.length)];
    return canonical(merged) === canonical(messages) ? messages : merged;
  };

  /** The ids of messages that an edit or an erasure has taken away. */
  #gone = /** @type {Set<string>} */ (new Set());

  /**
   * @param {Message[]} messages
   * @param {string} trigger
   */
  async #post(messages, trigger) {
    const question = messages.at(-1);
    if (!question || !["ready", "awaiting-approval"].includes(this.#snapshot.status)) return false;
    const asking = (this.#asking = { question, abort: new AbortController(), run: /** @type {string | undefined} */ (undefined) });
    this.#refusal = undefined;
    this.#publish();
    try {
      asking.run = await this.#host.post(messages, trigger, asking.abort.signal);
    } catch (error) {
      if (!asking.abort.signal.aborted) this.#refusal = redact(error);
    }
    if (!asking.run) this.#asking = undefined;
    this.#publish();
    return Boolean(asking.run);
  }

  /** For the controller, which feeds this store. */
  feed = {
    /** The event stream's `turns` parameter, if there is to be one. */
    known: () => {
      if (!this.#followed) return undefined;
      const runs = this.#runs ?? [];
      return [runs.at(-1) ?? "", ...runs.filter((run) => !this.#turns.get(run)?.final)].join();
    },

    /** @type {(event: string, data: any) => void} */
    hear: (event, data) => {
      if (event === "runs") {
        this.#runs = data;
        // A long chat's oldest turns leave the list too, but an erasure takes them all.
        const erased = this.#turns.size > 0 && !data.some((/** @type {string} */ run) => this.#turns.has(run));
        for (const [run, { question, reply }] of this.#turns) {
          if (!data.includes(run)) this.#turns.delete(run);
          if (erased) this.#gone.add(question.id).add(reply.id);
        }
        if (erased && !data.length) this.#host.clear();
      } else if (event === "turn") {
        this.#turns.set(data.run, data);
        const draft = this.#drafts.get(data.run);
        // Until its first words are read, a draft is named without its attempt.
        if (!data.draft) this.#drafts.delete(data.run);
        else if (!draft?.id?.startsWith(data.draft)) this.#drafts.set(data.run, { id: data.draft, shown: [], heard: [] });
        data.reply.parts.forEach(this.#host.apply);
      } else if (event === "words") this.#hearWords(data);
      else for (const draft of this.#drafts.values()) draft.heard = [];
      this.#publish();
    },

    /** @param {boolean} live */
    mark: (live) => {
      this.#live = live;
      this.#publish();
    },

    /** @type {(id: string, answered: Promise<Call>) => Promise<Call>} */
    answer: async (id, answered) => {
      this.#answering.add(id);
      this.#publish();
      try {
        const now = await answered;
        // The prompt goes at once, unless the stream is further on already.
        for (const turn of this.#turns.values()) {
          turn.calls = turn.calls.map((call) => (call.id === now.id && promptsOf(call).includes(id) ? now : call));
        }
        return now;
      } finally {
        this.#answering.delete(id);
        this.#publish();
      }
    },
  };

  /** @param {{ run: string, place: number, kind: string, text: string }} words */
  #hearWords({ run, place, kind, text }) {
    const draft = this.#drafts.get(run);
    if (!draft) return;
    const part = (draft.heard[place] = { type: kind, text: (draft.heard[place]?.text ?? "") + text, state: "streaming" });
    // A new connection brings the draft from its start.
    if (part.text.length >= (draft.shown[place]?.text.length ?? 0)) draft.shown[place] = part;
  }

  /** A question that was edited or regenerated takes the place of its earlier turn, and of all after that. */
  #shown() {
    /** @type {Turn[]} */
    const shown = [];
    for (const turn of (this.#runs ?? []).flatMap((run) => this.#turns.get(run) ?? [])) {
      const earlier = shown.findIndex(({ question }) => question.id === turn.question.id);
      for (const { question, reply } of earlier < 0 ? [] : shown.splice(earlier)) this.#gone.add(question.id).add(reply.id);
      shown.push(turn);
    }
    return shown;
  }

  #publish() {
    if (this.#asking?.run && this.#turns.has(this.#asking.run)) this.#asking = undefined;
    this.#loaded ||= Boolean(this.#runs?.every((run) => this.#turns.has(run)));
    const [turns, asked] = [this.#loaded ? this.#shown() : [], this.#asking?.question];
    const calls = Object.fromEntries(turns.flatMap((turn) => turn.calls.map((call) => [call.id, call])));
    const messages = turns.flatMap(({ run, question, reply }) => {
      const draft = this.#drafts.get(run)?.shown ?? [];
      if (!reply.parts.length && !draft.length) return [question];
      return [question, draft.length ? { ...reply, parts: [...reply.parts, { type: "step-start" }, ...draft] } : reply];
    });
    if (asked && !messages.some(({ id }) => id === asked.id)) messages.push(asked);
    const state = turns.at(-1)?.state;
    const status = state === "running" ? "streaming" : state === "awaiting-approval" ? state : "ready";
    this.#snapshot = Object.freeze({
      messages,
      calls,
      status: !this.#loaded ? "loading" : asked ? "submitted" : status,
      live: this.#live && this.#loaded,
      answering: [...this.#answering],
      error: this.#refusal ?? (asked ? undefined : turns.at(-1)?.error),
    });
    for (const listener of [...this.#listeners]) {
      try {
        listener();
      } catch (error) {
        this.#host.report(error);
      }
    }
  }
}

/**
 * `useChat` sends a step's answers together, so it holds the first while the user decides on the second.
 * @template {{ parts: any[] }} Own
 * @param {Own} stored
 * @param {Own | undefined} own
 * @returns {Own}
 */
function withAnswers(stored, own) {
  const ownPart = (/** @type {Part} */ { toolCallId }) => own?.parts.find((part) => part.toolCallId === toolCallId);
  const isAsked = (/** @type {Part | undefined} */ part) => part?.state === "approval-requested";
  const undecided = stored.parts.some((part) => isAsked(part) && isAsked(ownPart(part)));
  const held = (/** @type {Part} */ part) => undecided && isAsked(part) && ownPart(part)?.state === "approval-responded";
  return { ...own, ...stored, parts: stored.parts.map((part) => (held(part) ? ownPart(part) : part)) };
}
