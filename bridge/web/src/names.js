/** @typedef {{ component: string, tool: string }} Address */

/**
 * The name that a model sees: a readable prefix and a hash of the address. The bridge makes the same one.
 * @param {Address} address
 */
export function modelName({ component, tool }) {
  const words = `${component}_${tool}`.replace(/[^A-Za-z0-9]+/g, "_").replace(/^_|_$/g, "");
  const prefix = /^[A-Za-z]/.test(words) ? words : `ui_${words}`.replace(/_$/, "");
  const hash = crc32(new TextEncoder().encode(JSON.stringify([component, tool])));
  return `${prefix.slice(0, 48)}_${hash.toString(16).padStart(8, "0")}`;
}

/** @param {Uint8Array} bytes */
function crc32(bytes) {
  let crc = ~0;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

/** `crypto.randomUUID` is missing from pages that are served without TLS. */
export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");
}
