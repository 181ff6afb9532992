import { backOff, mayPass, Refusal } from "./connection.js";

/** @import { Connection, Stream } from "./connection.js" */
/** @typedef {{ id?: string, role?: string }} Message */
/** @typedef {{ type: string, [field: string]: any }} Chunk */

const JSON_BODY = { "content-type": "application/json" };

/**
 * Send a turn's request until the bridge answers it. A turn that is posted twice runs once.
 * @param {Connection} connection
 * @param {RequestInfo | URL} url
 * @param {RequestInit} init
 * @param {AbortSignal} [until] Ends the tries, but not one that is under way: only its answer names the turn.
 */
export async function reach(connection, url, init, until) {
  for (let tries = 0; ; tries++) {
    try {
      return await connection.stream(url, init, tries);
    } catch (error) {
      // These may pass too, but are more often a mistake or a limit, of which the user should hear.
      const tell = ["no-token", "rate-limited", "internal-error"].includes(/** @type {any} */ (error).code);
      if (tell || !mayPass(error)) throw error;
      await backOff(tries, until);
      until?.throwIfAborted();
    }
  }
}

/**
 * A response for the AI SDK whose body outlasts the connections that feed it.
 * @param {Connection} connection
 * @param {Stream} first
 * @param {Message[]} posted
 * @param {AbortSignal} [signal]
 */
export function unbroken(connection, first, posted, signal) {
  const cancelled = new AbortController();
  signal?.addEventListener("abort", () => cancelled.abort(signal.reason), { once: true });
  const chunks = chunksOf(connection, first, posted, cancelled.signal);
  const encoder = new TextEncoder();
  const body = new ReadableStream({
    async pull(stream) {
      const { done, value } = await chunks.next();
      stream.enqueue(encoder.encode(`data: ${done ? "[DONE]" : JSON.stringify(value)}\n\n`));
      if (done) stream.close();
    },
    cancel: () => cancelled.abort(),
  });
  return new Response(body, { headers: first.response.headers });
}

/**
 * After a break, the bridge is told what has come, and sends the rest.
 * @param {Connection} connection
 * @param {Stream} first
 * @param {Message[]} posted
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
async function* chunksOf(connection, first, posted, signal) {
  const run = first.response.headers.get("x-toolbus-run");
  /** @type {Chunk[]} */
  const received = [];
  /** @type {Stream | undefined} */
  let stream = first;
  signal.addEventListener("abort", () => stream?.close());
  for (let tries = 0; ; tries++) {
    try {
      const reply = posted.findLast(({ id, role }) => role === "assistant" && id === received[0]?.messageId) ?? continued(posted);
      const init = { method: "POST", headers: JSON_BODY, body: JSON.stringify({ run, reply, chunks: received }), signal };
      stream ??= await connection.stream(connection.url("chat/rest"), init, tries);
      for await (const { data } of stream.events) {
        /** @type {Chunk} */
        const chunk = JSON.parse(data);
        if (chunk.type === "error" && JSON.parse(chunk.errorText).code === "interrupted") break;
        keep(received, chunk);
        tries = 0;
        yield chunk;
        if (chunk.type === "finish" || chunk.type === "error") return;
      }
    } catch (error) {
      if (error instanceof Refusal && !mayPass(error)) return yield { type: "error", errorText: error.body };
    } finally {
      stream?.close();
      stream = undefined;
    }
    await backOff(tries, signal);
    signal.throwIfAborted();
  }
}

/** @param {Message[]} posted */
function continued(posted) {
  return posted.at(-1)?.role === "assistant" ? posted.at(-1) : undefined;
}

/**
 * The bridge needs the words that have come, and only the state of each call.
 * @param {Chunk[]} received
 * @param {Chunk} chunk
 */
function keep(received, { input, output, errorText, ...chunk }) {
  const last = received.at(-1);
  if (chunk.delta !== undefined && last?.type === chunk.type && last.id === chunk.id) last.delta += chunk.delta;
  else received.push(chunk);
}
