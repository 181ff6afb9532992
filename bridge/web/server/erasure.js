/** Asking for a principal to be erased, and waiting until that is done. */

import { ToolbusError } from "./errors.js";

/**
 * @typedef {object} Erasure
 * @property {number} calls How many were erased.
 * @property {number} artifacts
 * @property {string[]} unfinished Calls that have been cancelled, and go when they end.
 * @property {string[]} unknown Calls that go when an operator has resolved them.
 */

const ASK_AGAIN_MS = 100;

/**
 * @param {import("./link.js").Link} link
 * @param {{principal: string, by: string, wait?: boolean}} options
 * @returns {Promise<Erasure>}
 */
export async function erase(link, { principal, by, wait = false }) {
  const { calls, artifacts, unfinished, unknown } = await link.ask({ type: "Erase", principal, by }, "Erasure");
  if (!wait) return { calls, artifacts, unfinished, unknown };
  let ended = 0;
  const flows = [];
  for (const id of unfinished) {
    const left = await whatStays(link, id);
    if (!left) ended++;
    else if (left.state === "unknown") unknown.push(id);
    else flows.push(id);
    for (const each of left?.waiting_for ?? []) if (each.kind === "unknown") unknown.push(each.call_id);
  }
  let scrubbing = await link.ask({ type: "ScrubNow" }, "Scrubbing");
  while (!scrubbing.done) scrubbing = await link.ask({ type: "ScrubNow", through: scrubbing.through }, "Scrubbing");
  return { calls: calls + ended, artifacts, unfinished: flows, unknown: [...new Set(unknown)] };
}

/**
 * Wait until the call has been erased, or waits for a person, a signal or a long timer.
 * @param {import("./link.js").Link} link @param {string} id
 */
async function whatStays(link, id) {
  try {
    for (;;) {
      const result = await link.ask({ type: "Wait", call_id: id, until: "parked" });
      if (["unknown", "paused", "waiting"].includes(result.state)) return result;
      await new Promise((resolve) => setTimeout(resolve, ASK_AGAIN_MS));
    }
  } catch (error) {
    if (error instanceof ToolbusError && error.code === "call-not-found") return null;
    throw error;
  }
}
