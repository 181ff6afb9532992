// The worker's side of the protocol in contracts/asyncapi.yaml, section "Writing a worker".

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "@nats-io/transport-node";

/** Throw this to fail with a message that callers and models may see. It says that nothing changed. */
export class ToolError extends Error {
  constructor(message, code = "tool-error") {
    super(message);
    this.code = code;
  }
}

const clock = () => performance.now() / 1000;
const clip = (text, length) => String(text).slice(0, length).toWellFormed();

function strictly(key, value) {
  // JSON.stringify would write null for NaN, and half a surrogate pair would make the whole report unreadable.
  if (typeof value === "number" && !Number.isFinite(value)) throw new TypeError(`${value} is not JSON`);
  if (!key.isWellFormed() || value?.isWellFormed?.() === false) throw new TypeError("a string is not Unicode");
  return value;
}

/** How a job ended, as the fields of a RunResult. */
async function perform(tool, job, signal) {
  let value, text;
  try {
    value = await tool.run(job.input, { signal, principal: job.principal, key: job.key });
  } catch (error) {
    if (error instanceof ToolError) {
      return { ended: "error", code: clip(error.code, 64), message: clip(error.message, 2000) };
    }
    const ended = signal.aborted && error?.name === "AbortError" ? "interrupted" : "raised";
    return { ended, detail: clip(error?.stack ?? error, 8000) };
  }
  try {
    text = JSON.stringify(value ?? null, strictly);
  } catch (error) {
    return { ended: "invalid-output", detail: clip(error, 8000) };
  }
  if (Buffer.byteLength(text) > job.max_output_bytes) return { ended: "too-large" };
  return { ended: "returned", output: JSON.parse(text) };
}

/** Serve `tools`, a list of `{ spec, run }`. Resolves once they can be called, to a function that stops in good order. */
export async function serve(name, tools, credentials, concurrency = 16) {
  const instance = randomUUID();
  const inbox = `toolbus.inbox.worker.${name}`;
  const work = `toolbus.worker.${name}.work`;
  const nats = await connect({
    servers: credentials.urls,
    user: credentials.user,
    pass: credentials.password,
    tls: credentials.tls_ca ? { ca: credentials.tls_ca } : undefined,
    inboxPrefix: inbox,
    maxReconnectAttempts: -1,
    reconnectTimeWait: 250,
  });

  // Each run that is not yet acknowledged: { stopper, result }.
  const held = new Map();
  let obeyed = [0, 0];
  let draining = false;
  let lease;
  let renewedAt = clock();

  const encode = (type, fields) => JSON.stringify({ type, v: 1, instance, ...fields });
  const report = (fields) => nats.publish(work, encode("Report", { clock: clock(), draining, ...fields }));
  const askOnce = (subject, type, fields) =>
    nats.request(subject, encode(type, fields), { timeout: 1000 }).then((answer) => answer.json());

  async function ask(subject, type, fields) {
    for (;;) {
      const answer = await askOnce(subject, type, fields).catch((error) => {
        if (error.cause?.name === "PermissionViolationError" || nats.isClosed()) throw error;
      });
      if (answer?.type === "Rejected") throw new Error(answer.message);
      if (answer && answer.type !== "Retry") return answer;
      await sleep(100);
    }
  }

  function reportFully() {
    for (const { result } of held.values()) if (result) report({ results: [result] });
    report({ obeyed, held: [...held.keys()] });
  }

  async function introduce(again) {
    ({ lease } = await ask(work, "Hello", { concurrency }));
    for (const { spec } of tools) await ask(`toolbus.worker.${name}.register.${spec.name}`, "Register", { spec, again });
    reportFully();
  }

  async function start(job, startBy) {
    const run = { stopper: new AbortController() };
    held.set(job.run, run);
    const tool = tools.find(({ spec }) => spec.name === job.tool);
    const deadline = setTimeout(() => run.stopper.abort(), Math.min(job.timeout * 1000, 2 ** 31 - 1));
    const late = draining || clock() > startBy;
    const ending = await (late ? { ended: "unstarted" } : perform(tool, job, run.stopper.signal));
    clearTimeout(deadline);
    run.result = { run: job.run, ...ending };
    report({ results: [run.result] });
  }

  const stop = (runs) => runs.forEach((run) => held.get(run)?.stopper.abort());

  function obey({ mark, jobs = [], start_by = 0, stop: unwanted = [], acknowledged = [], probe, stranger }) {
    if ((mark[0] - obeyed[0] || mark[1] - obeyed[1]) <= 0) return;
    const newLeader = obeyed[0] > 0 && mark[0] > obeyed[0];
    obeyed = mark;
    for (const run of acknowledged) held.delete(run);
    for (const job of jobs) if (!held.has(job.run)) start(job, start_by);
    stop(unwanted);
    if (probe) report({});
    if (stranger || newLeader) introduce(true).catch(console.error);
  }

  async function beat() {
    const askedAt = clock();
    if (askedAt - renewedAt > lease) stop([...held.keys()]);
    const answer = await askOnce(work, "Beat").catch(() => undefined);
    if (answer?.type !== "Renewed") return;
    renewedAt = askedAt;
    stop(answer.stop ?? []);
  }

  nats.subscribe(`${inbox}.orders.${instance}`, { callback: (error, message) => error || obey(message.json()) });
  nats.subscribe(`${inbox}.presence`, { callback: (error) => error || reportFully() });
  await introduce(false);
  renewedAt = clock();
  const pulse = setInterval(() => (reportFully(), beat()), Math.min(lease / 5, 1) * 1000);

  return async () => {
    draining = true;
    reportFully();
    while (held.size > 0) await sleep(20);
    clearInterval(pulse);
    await askOnce(work, "Goodbye", { held: [] }).catch(() => undefined);
    await nats.close();
  };
}
