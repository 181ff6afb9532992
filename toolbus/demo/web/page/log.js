// Draws the chat. Everything in it comes from the controller's snapshot, so no tab can show what the server does not have.
import { h, money } from "./views.js";

const WAITS = {
  approval: "for an approval",
  question: "for your answer",
  signal: "for news from outside",
  timer: "for a set time",
  operator: "for an operator",
  call: "for one of its steps",
};

/** By key. An element is kept while its data stays the same, and with it what the user has typed there. */
let drawn = new Map();

export function drawLog(log, { messages, calls, answering, status, error }, controller) {
  const [before, elements] = [drawn, [log.querySelector(".intro")]];
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  drawn = new Map();
  const add = (data, make) => {
    const key = JSON.stringify(data);
    elements.push(drawn.set(key, before.get(key) ?? make()).get(key));
    return elements.at(-1);
  };
  const addPrompt = (wait) => {
    const form = add(wait, () => (wait.kind === "question" ? question : approval)(wait, controller));
    const sending = (form.querySelector("fieldset").disabled = answering.includes(wait.id));
    form.querySelector(".sending").textContent = sending ? "Sending your answer…" : "";
  };
  for (const { id, role, parts } of messages) {
    for (const [place, part] of parts.entries()) {
      if (part.type === "text") add([id, place, part.text], () => h("p", { className: `bubble ${role}` }, part.text));
      if (part.type !== "dynamic-tool") continue;
      const call = calls[part.toolCallId];
      if (call.approver === "principal") addPrompt({ id: call.id, input: call.input, prompt: call.approval_message });
      else add([id, place, call], () => line(call));
      call.waiting_for?.filter((wait) => wait.id).forEach(addPrompt);
    }
  }
  if (error) add(error, () => h("p", { className: "error" }, error.message));
  for (const stale of [...log.children].filter((child) => !elements.includes(child))) stale.remove();
  elements.forEach((element, place) => log.children[place] === element || log.insertBefore(element, log.children[place]));
  log.ariaBusy = String(status === "submitted" || status === "streaming");
  if (atEnd || status === "submitted") log.scrollTop = log.scrollHeight;
}

function line({ address, name, state, error, for_model, waiting_for = [] }) {
  const reasons = [...new Set(waiting_for.map(({ kind }) => WAITS[kind]))].join(" and ");
  const failed = error && state !== "paused";
  const detail = state === "succeeded" ? JSON.stringify(for_model) : failed ? error.code : `${state} ${reasons}`.trim();
  return h(
    "p",
    { className: `call ${state === "succeeded" ? "done" : failed ? "failed" : "unfinished"}` },
    h("b", {}, address ? `${address.component} · ${address.tool}` : name),
    h("code", {}, detail),
  );
}

/** A form whose `send` gets its fields and the button that was pressed. If that fails, the form says why and stays. */
function prompt(label, title, note, controls, send) {
  const problem = h("p", { className: "error", role: "alert" });
  const onsubmit = (event) => {
    event.preventDefault();
    problem.textContent = "";
    send(event.target.elements, event.submitter).catch((error) => (problem.textContent = error.message));
  };
  return h(
    "form",
    { className: "approval", role: "group", ariaLabel: label, onsubmit },
    h("strong", {}, title),
    h("p", { className: "muted" }, note),
    h("fieldset", {}, controls),
    h("p", { className: "muted sending", role: "status" }),
    problem,
  );
}

function approval({ id, input, prompt: message }, controller) {
  const field = (text, properties) => h("label", {}, text, h("input", { autocomplete: "off", ...properties }));
  const title = (cents) => `Refund ${money(cents)} of order ${input.order_id}?`;
  const centsOf = (amount) => Math.round(amount.valueAsNumber * 100);
  // Enter in a field presses the first button, which must not approve for someone who is saying why not.
  const onkeydown = (event) => event.key === "Enter" && event.preventDefault();
  const oninput = ({ target }) => target.validity.valid && (form.firstChild.textContent = title(centsOf(target)));
  const value = (input.amount_cents / 100).toFixed(2);
  const controls = [
    h("button", { className: "primary" }, "Approve"),
    h("button", { value: "deny", formNoValidate: true }, "Deny"),
    h(
      "details",
      {},
      h("summary", {}, "Change the amount, or say why not"),
      field("Amount in dollars", { name: "amount", type: "number", min: "0.01", step: "0.01", required: true, value, oninput }),
      field("Why not", { name: "why", maxLength: 1000, onkeydown }),
    ),
  ];
  const note = message || "The server holds this call. Nothing runs until you approve it.";
  const form = prompt("Approval", title(input.amount_cents), note, controls, ({ amount, why }, button) =>
    button?.value === "deny"
      ? controller.deny(id, { message: why.value })
      : controller.approve(id, { input: { ...input, amount_cents: centsOf(amount) } }),
  );
  return form;
}

function question({ id, prompt: text }, controller) {
  const controls = [
    h("input", { name: "answer", ariaLabel: text, required: true, autocomplete: "off" }),
    h("button", { className: "primary" }, "Answer"),
  ];
  return prompt("Question", text, "", controls, ({ answer }) => controller.reply(id, answer.value));
}
