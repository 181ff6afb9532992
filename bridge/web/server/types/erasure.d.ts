/** Asking for a principal to be erased, and waiting until that is done. */
export type Erasure = {
    /**
     * How many were erased.
     */
    calls: number;
    artifacts: number;
    /**
     * Calls that have been cancelled, and go when they end.
     */
    unfinished: string[];
    /**
     * Calls that go when an operator has resolved them.
     */
    unknown: string[];
};
/**
 * @param {import("./link.js").Link} link
 * @param {{principal: string, by: string, wait?: boolean}} options
 * @returns {Promise<Erasure>}
 */
export declare function erase(link: import("./link.js").Link, { principal, by, wait }: {
    principal: string;
    by: string;
    wait?: boolean;
}): Promise<Erasure>;
