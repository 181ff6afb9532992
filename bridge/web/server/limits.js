/** Reading how much of each limit is in use. */

/**
 * @typedef {object} LimitCount
 * @property {string} id Tells counts apart whose `per` is no longer known.
 * @property {string | null} per Null once the calls behind the count are pruned or erased.
 * @property {number} used
 * @property {number} running
 * @property {number} waiting
 *
 * @typedef {object} Limit
 * @property {string} name
 * @property {string[]} tools
 * @property {number | null} max
 * @property {number | null} window In seconds.
 * @property {"deny" | "ask" | "wait"} over
 * @property {number | null} concurrent
 * @property {LimitCount[]} counts The nearest to the maximum first.
 */

/**
 * @param {import("./link.js").Link} link
 * @param {{name?: string, per?: string, top?: number}} options
 * @returns {Promise<Limit[]>}
 */
export async function readLimits(link, { name, per, top }) {
  /** @type {Limit[]} */
  const found = [];
  for (;;) {
    const page = await link.ask({ type: "ReadLimits", name, per, top, after: found.at(-1)?.name }, "LimitPage");
    found.push(...page.limits.map(limitOf));
    if (!page.more) return found;
  }
}

/** Amounts come as text, since the bus keeps them exact. @param {import("./link.js").Message} sent @returns {Limit} */
function limitOf({ name, tools, max, window = null, over = "deny", concurrent = null, counts }) {
  /** @param {import("./link.js").Message} count */
  const countOf = ({ id, per = null, used, running, waiting }) => ({ id, per, used: Number(used), running, waiting });
  return { name, tools, max: max === undefined ? null : Number(max), window, over, concurrent, counts: counts.map(countOf) };
}
