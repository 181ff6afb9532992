/**
 * A map that forgets what was used longest ago.
 * @template Value
 */
export declare class Recent<Value> {
    #private;
    /** @param {number} capacity */
    constructor(capacity: number);
    /** @param {string} key */
    get(key: string): Value | undefined;
    /**
     * @param {string} key
     * @param {Value} value
     */
    set(key: string, value: Value): Value;
}
/**
 * One spelling for a JSON value, whatever the order of its keys.
 * @param {unknown} value
 */
export declare function canonical(value: unknown): string;
