import { Controller } from "./bridge/web/toolbus.js";
import { Chat } from "./chat.js";
import { chart, h, message, receipt, table } from "./views.js";

const $ = (selector) => document.querySelector(selector);
const { model, run } = await (await fetch("about")).json();
const chatId = new URLSearchParams(location.search).get("chat") || "first";

$("#model").textContent = model ? `Model: ${model}` : "Scripted model: no AI, no key";

export const controller = new Controller({
  version: "1",
  bridge: {
    url: "bridge",
    token: async () => (await fetch(`chats/${encodeURIComponent(chatId)}/token`, { method: "POST" })).text(),
  },
  onConnection: (online) => {
    $("#connection").textContent = online ? "Live" : "Reconnecting";
    $("#connection").classList.toggle("live", online);
  },
});

function mount(id, tools, view, words) {
  const [card, store] = [$(`#${id}`), controller.store(id)];
  const draw = () => {
    const { status, props, error, approval } = store.getSnapshot();
    const shown = props && status !== "empty" ? view(props) : [h("p", { className: "muted" }, words[status] ?? (error ? "" : words.idle))];
    card.dataset.status = status;
    card.querySelector(".status").textContent = approval ? "awaiting approval" : status;
    card.querySelector(".body").replaceChildren(...(error ? [h("p", { className: "error" }, error.message)] : []), ...shown);
  };
  controller.mount(id, tools);
  store.subscribe(draw);
  draw();
}

mount("sales-chart", { show: {} }, chart, { idle: "Ask for the sales to see a chart here." });
mount("orders-table", { show: {} }, table, { idle: "Ask for the orders to see them here.", empty: "No orders match." });
mount("refund-card", { refund: {} }, receipt, { idle: "None yet." });

// This tool runs in the browser alone. One tab claims the call, and every tab gets its output.
controller.mount("page", { "set-theme": { toProps: (output) => output.theme } });
controller.store("page").subscribe(() => {
  document.documentElement.dataset.theme = controller.store("page").getSnapshot().props ?? "";
});

const chat = new Chat(`${run}/${chatId}`, controller, drawChat);
const intro = $(".intro");

function drawChat() {
  chat.messages.flatMap(({ parts }) => parts).forEach(controller.applyToolPart);
  const log = $("#messages");
  log.replaceChildren(
    intro,
    ...chat.messages.flatMap((each) => message(each, (part, approved) => chat.answer(part, approved))),
    ...(chat.error ? [h("p", { className: "error" }, chat.error)] : []),
  );
  log.ariaBusy = String(chat.unfinished);
  log.scrollTop = log.scrollHeight;
  for (const button of document.querySelectorAll("#ask button, #suggestions button")) {
    button.disabled = chat.unfinished || chat.awaitsApproval;
  }
  for (const button of log.querySelectorAll("button")) button.disabled = chat.unfinished;
}

$("#ask").onsubmit = (event) => {
  event.preventDefault();
  chat.ask(event.target.question.value);
  event.target.reset();
};
for (const button of $("#suggestions").children) button.onclick = () => chat.ask(button.textContent);
$("#new-chat").onclick = () => location.assign(`?chat=${crypto.randomUUID().slice(0, 8)}`);

controller.connect();
chat.refresh();
