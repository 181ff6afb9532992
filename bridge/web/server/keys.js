import { createHash } from "node:crypto";

export const MAX_TEXT = 512;

/** Half a surrogate pair cannot be sent. Python puts "?" in its place too. @param {string} text */
export const wellFormed = (text) => text.replace(/\p{Surrogate}/gu, "?");

/**
 * Stored calls are found by it, so it must never change. The Python scope makes the same one.
 * @param {string} turn @param {number | string} step @param {number} position @param {string} [toolCallId]
 */
export function defaultKey(turn, step, position, toolCallId = "") {
  const key = [turn, step, position, toolCallId].map((part) => encodeURIComponent(wellFormed(`${part}`))).join("/");
  return key.length <= MAX_TEXT ? key : createHash("sha256").update(key).digest("hex");
}

/** @param {string} what @param {unknown} text */
export function checkedText(what, text) {
  if (typeof text !== "string" || !text || [...text].length > MAX_TEXT) {
    throw new TypeError(`${what} must be a text of 1 to ${MAX_TEXT} characters.`);
  }
  return text;
}
