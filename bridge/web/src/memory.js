/**
 * A map that forgets what was used longest ago.
 * @template Value
 */
export class Recent {
  /** @type {Map<string, Value>} */
  #values = new Map();
  #capacity;

  /** @param {number} capacity */
  constructor(capacity) {
    this.#capacity = capacity;
  }

  /** @param {string} key */
  get(key) {
    const value = this.#values.get(key);
    if (value !== undefined) this.set(key, value);
    return value;
  }

  /**
   * @param {string} key
   * @param {Value} value
   */
  set(key, value) {
    this.#values.delete(key);
    this.#values.set(key, value);
    if (this.#values.size > this.#capacity) this.#values.delete(/** @type {string} */ (this.#values.keys().next().value));
    return value;
  }
}

/**
 * One spelling for a JSON value, whatever the order of its keys.
 * @param {unknown} value
 */
export function canonical(value) {
  return JSON.stringify(value ?? null, (_key, inner) =>
    inner && typeof inner === "object" && !Array.isArray(inner)
      ? Object.fromEntries(Object.entries(inner).sort(([one], [other]) => (one < other ? -1 : 1)))
      : inner,
  );
}
