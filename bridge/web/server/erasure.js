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
  for (const id of unfinished) {
    if (await endsUnknown(link, id)) unknown.push(id);
    else ended++;
  }
  let scrubbing = await link.ask({ type: "ScrubNow" }, "Scrubbing");
  while (!scrubbing.done) scrubbing = await link.ask({ type: "ScrubNow", through: scrubbing.through }, "Scrubbing");
  return { calls: calls + ended, artifacts, unfinished: [], unknown };
}

/** Wait until the call has been erased or is `unknown`. @param {import("./link.js").Link} link @param {string} id */
async function endsUnknown(link, id) {
  try {
    while ((await link.ask({ type: "Wait", call_id: id, until: "outcome" })).state !== "unknown") {
      await new Promise((resolve) => setTimeout(resolve, ASK_AGAIN_MS));
    }
    return true;
  } catch (error) {
    if (error instanceof ToolbusError && error.code === "call-not-found") return false;
    throw error;
  }
}
