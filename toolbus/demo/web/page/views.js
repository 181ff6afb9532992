// Data reaches the page only as text nodes, so markup in it stays text.
export function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

const dollars = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
export const money = (cents) => dollars.format(cents / 100);

export function chart({ by, bars }) {
  const most = Math.max(1, ...bars.map((bar) => bar.net_cents + bar.refunded_cents));
  const fill = (className, cents) => {
    const element = h("span", { className, title: `${className}: ${money(cents)}` });
    element.style.width = `${(100 * cents) / most}%`;
    return cents > 0 && element;
  };
  const rows = bars.flatMap((bar) => [
    h("span", { className: "label" }, bar.label),
    h("span", { className: "track" }, fill("kept", bar.net_cents), fill("refunded", bar.refunded_cents)),
    h("span", { className: "number" }, money(bar.net_cents)),
  ]);
  const key = (className, text) => h("span", {}, h("i", { className }), text);
  return [
    h("p", { className: "legend" }, h("span", {}, `By ${by}`), key("kept", "Kept"), key("refunded", "Refunded")),
    h("div", { className: "bars" }, rows),
  ];
}

export function table(orders) {
  const cell = (tag) => (text, column) => h(tag, { className: column > 2 ? "number" : "" }, text);
  const row = (order) => {
    const refunded = order.refunded_cents ? money(order.refunded_cents) : "–";
    return h("tr", {}, [order.order_id, order.customer, order.item, money(order.paid_cents), refunded].map(cell("td")));
  };
  const head = h("tr", {}, ["Order", "Customer", "Item", "Paid", "Refunded"].map(cell("th")));
  return [h("table", {}, h("thead", {}, head), h("tbody", {}, orders.map(row)))];
}

export function receipt(refund) {
  return [
    h("p", { className: "amount" }, money(refund.amount_cents)),
    h("p", { className: "muted" }, `Refund no. ${refund.refund_id}, of order ${refund.order_id}`),
  ];
}
