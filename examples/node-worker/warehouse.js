// Two tools over a stock that is kept in memory. Run `toolbus dev`, then `node warehouse.js` in the same folder.

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { serve, ToolError } from "./worker.js";

const stock = new Map([["kettle", 10]]);

const object = (properties) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});

const tools = [
  {
    spec: {
      name: "await_stock",
      description: "Wait until at least so many of an item are in stock, and say how many there are.",
      effect: "read",
      input_schema: object({ item: { type: "string" }, at_least: { type: "integer" } }),
      output_schema: { type: "integer" },
    },
    async run({ item, at_least }, { signal }) {
      while ((stock.get(item) ?? 0) < at_least) await sleep(50, undefined, { signal });
      return stock.get(item) ?? 0;
    },
  },
  {
    spec: {
      name: "move_stock",
      description: "Add to an item's stock, or with a negative count take from it.",
      effect: "write",
      lane: "item:{item}",
      input_schema: object({ item: { type: "string" }, count: { type: "integer" } }),
      output_schema: object({ left: { type: "integer" } }),
    },
    run({ item, count }) {
      const left = (stock.get(item) ?? 0) + count;
      if (left < 0) throw new ToolError("There are not that many.", "out-of-stock");
      stock.set(item, left);
      return { left };
    },
  },
];

const file = process.env.TOOLBUS_CREDS || `${process.env.TOOLBUS_DIR || ".toolbus"}/creds/dev-worker.json`;
// TextDecoder drops the byte order mark that some editors add.
const stop = await serve("warehouse", tools, JSON.parse(new TextDecoder().decode(readFileSync(file))));
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, stop);
console.log("ready");
