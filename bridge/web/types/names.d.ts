/** @typedef {{ component: string, tool: string }} Address */
export type Address = {
    component: string;
    tool: string;
};
/**
 * The name that a model sees: a readable prefix and a hash of the address. The bridge makes the same one.
 * @param {Address} address
 */
export declare function modelName({ component, tool }: Address): string;
/** `crypto.randomUUID` is missing from pages that are served without TLS. */
export declare function randomId(): string;
