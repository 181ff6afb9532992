import { Controller } from "./bridge/web/toolbus.js";
import { drawLog } from "./log.js";
import { chart, h, receipt, table } from "./views.js";

const $ = (selector) => document.querySelector(selector);
const chatId = new URLSearchParams(location.search).get("chat") || "first";

fetch("about")
  .then((response) => response.json())
  .then(({ model }) => ($("#model").textContent = model ? `Model: ${model}` : "Scripted model: no AI, no key"), () => {});

export const controller = new Controller({
  version: "1",
  bridge: {
    url: "bridge",
    token: async () => (await fetch(`chats/${encodeURIComponent(chatId)}/token`, { method: "POST" })).text(),
  },
});

/** A chart or table keeps its last data while it loads or has failed. A receipt is only for the call that made it. */
function mount(id, tools, view, words, { keepsData = true } = {}) {
  const [card, store] = [$(`#${id}`), controller.store(id)];
  const draw = () => {
    const { status, props, error, approval, flow } = store.getSnapshot();
    const hasData = props && (status === "success" || (keepsData && status !== "empty"));
    const shown = hasData ? view(props) : [h("p", { className: "muted" }, words[status] ?? "")];
    card.dataset.status = status;
    card.querySelector(".status").textContent = approval ? "awaiting approval" : (flow?.state ?? status);
    card.querySelector(".body").replaceChildren(...(error ? [h("p", { className: "error" }, error.message)] : []), ...shown);
  };
  controller.mount(id, tools);
  store.subscribe(draw);
  draw();
}

mount("sales-chart", { show: {} }, chart, { idle: "Ask for the sales to see a chart here." });
mount("orders-table", { show: {} }, table, { idle: "Ask for the orders to see them here.", empty: "No orders match." });
mount("refund-card", { refund: {}, return: {} }, receipt, { idle: "None yet.", loading: "Not confirmed yet." }, { keepsData: false });

// This tool runs in the browser alone. One tab claims the call, and every tab gets its output.
controller.mount("page", { "set-theme": { toProps: (output) => output.theme } });
controller.store("page").subscribe(() => {
  document.documentElement.dataset.theme = controller.store("page").getSnapshot().props ?? "";
});

const { chat } = controller;

chat.subscribe(() => {
  const snapshot = chat.getSnapshot();
  const { status, live } = snapshot;
  const connection = live ? "Live" : status === "loading" ? "Connecting" : "Reconnecting";
  if ($("#connection").textContent !== connection) $("#connection").textContent = connection;
  document.body.dataset.live = live;
  drawLog($("#messages"), snapshot, controller);
  for (const button of document.querySelectorAll("#send, #suggestions button")) button.disabled = status !== "ready";
  $("#stop").hidden = status === "ready" || status === "loading";
});

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  const { question } = event.target;
  const text = question.value;
  question.value = "";
  if (!(await chat.send(text))) question.value ||= text;
};
// The second click of a double click is no second question, however quick the first answer was.
for (const button of $("#suggestions").children) button.onclick = ({ detail }) => detail < 2 && chat.send(button.textContent);
$("#stop").onclick = chat.stop;
$("#new-chat").onclick = () => location.assign(`?chat=${crypto.randomUUID().slice(0, 8)}`);

controller.connect();
