import { Rank } from "./component.js";
import { known, redact } from "./failure.js";
import { canonical, Recent } from "./memory.js";

/**
 * A tool part of an AI SDK message.
 * @typedef {object} ToolPart
 * @property {string} type
 * @property {string} toolCallId
 * @property {string} state
 * @property {string} [toolName]
 * @property {unknown} [input]
 * @property {unknown} [output]
 * @property {string} [errorText]
 * @property {any} [callProviderMetadata]
 * @property {any} [resultProviderMetadata]
 */

/**
 * What a part says of its call, before the call's own record is heard.
 * @param {ToolPart} part
 * @returns {Pick<import("./component.js").Update, "rank" | "error" | "approval">}
 */
export function hintOf(part) {
  // A part's own error text may hold anything, so it is never shown.
  if (part.state === "output-error") return { rank: Rank.hintedFailure, error: redact(known("tool-failed")) };
  if (part.state === "output-denied") return { rank: Rank.hintedFailure, error: redact(known("approval-denied")) };
  const asks = part.state === "approval-requested";
  return { rank: Rank.hinted, approval: asks ? { approver: "principal", input: part.input } : undefined };
}

/** Remembers the parts of a bridge's calls, to tell a replay from a contradiction. */
export class PartLedger {
  /** @type {Recent<{ input: string, outcome?: string, states: Set<string> }>} */
  #seen = new Recent(2048);

  /**
   * @param {ToolPart} part
   * @returns {"new" | "replay" | "conflict"}
   */
  record(part) {
    const input = canonical([part.toolName, part.input]);
    // The server seals only a result that cannot change any more.
    const final = part.state === "output-denied" || part.resultProviderMetadata?.toolbus?.seal;
    const outcome = final ? canonical([part.state, part.output, part.errorText]) : undefined;
    const first = this.#seen.get(part.toolCallId) ?? this.#seen.set(part.toolCallId, { input, states: new Set() });
    if (first.input !== input || (first.outcome && outcome && first.outcome !== outcome)) return "conflict";
    first.outcome ??= outcome;
    if (first.states.has(part.state)) return "replay";
    first.states.add(part.state);
    return "new";
  }
}
