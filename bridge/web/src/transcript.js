const MAX_MESSAGES = 200;
// What a bridge takes by default, less room for the manifest.
const MAX_BYTES = 7.5 * 1024 * 1024;

/**
 * The messages that are posted. Without the oldest, a long chat or one with pictures never outgrows a request.
 * @param {unknown[]} messages
 */
export function newest(messages) {
  const encoder = new TextEncoder();
  let [first, bytes, hasQuestion] = [messages.length, 0, false];
  for (; first > 0; first--) {
    const message = /** @type {{ role?: string }} */ (messages[first - 1]);
    bytes += encoder.encode(JSON.stringify(message)).length;
    if (hasQuestion && (bytes > MAX_BYTES || messages.length - first >= MAX_MESSAGES)) break;
    hasQuestion ||= message.role === "user";
  }
  return messages.slice(first);
}
