/** Reading how much of each limit is in use. */
export type LimitCount = {
    /**
     * Tells counts apart whose `per` is no longer known.
     */
    id: string;
    /**
     * Null once the calls behind the count are pruned or erased.
     */
    per: string | null;
    used: number;
    running: number;
    waiting: number;
};
export type Limit = {
    name: string;
    tools: string[];
    max: number | null;
    /**
     * In seconds.
     */
    window: number | null;
    over: "deny" | "ask" | "wait";
    concurrent: number | null;
    /**
     * The nearest to the maximum first.
     */
    counts: LimitCount[];
};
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
export declare function readLimits(link: import("./link.js").Link, { name, per, top }: {
    name?: string;
    per?: string;
    top?: number;
}): Promise<Limit[]>;
