/** A tool's schema in a form that providers take, by the same rules as in Python. */

// Providers refuse a whole request if one tool has any of these at its schema's root.
const NOT_AT_THE_ROOT = ["allOf", "anyOf", "oneOf", "not", "enum", "const"];
// OpenAI refuses a request with a pattern that Python cannot read: a Unicode class, or a group named as in JavaScript.
const UNREADABLE = /\\[pP]\{|\(\?<[A-Za-z_]/;
const SCHEMAS_BY_NAME = ["properties", "$defs", "definitions"];
const SCHEMAS = ["items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

/** The bus still checks each call against the whole schema. @param {Record<string, any>} schema */
export function offeredSchema(schema) {
  const rules = Object.entries(schema);
  const moved = rules.filter(([name]) => NOT_AT_THE_ROOT.includes(name));
  const offered = portable({ properties: {}, ...Object.fromEntries(rules.filter((rule) => !moved.includes(rule))) });
  if (!moved.length) return offered;
  return withNote(offered, `The input must also match: ${JSON.stringify(Object.fromEntries(moved))}`);
}

/** @param {any} schema @returns {any} */
function portable(schema) {
  if (typeof schema !== "object") return schema;
  if (Array.isArray(schema)) return schema.map(portable);
  const made = { ...schema };
  for (const keyword of SCHEMAS) if (keyword in made) made[keyword] = portable(made[keyword]);
  for (const keyword of SCHEMAS_BY_NAME.filter((keyword) => keyword in made)) {
    made[keyword] = Object.fromEntries(Object.entries(made[keyword]).map(([name, inner]) => [name, portable(inner)]));
  }
  // OpenAI wants an object as the `items` of every array, also outside strict mode.
  if (made.type?.includes("array") && (typeof made.items !== "object" || Array.isArray(made.items))) {
    if (Array.isArray(made.items)) made.prefixItems = made.items;
    else if (made.items === false) made.maxItems ??= made.prefixItems?.length ?? 0;
    made.items = {};
  }
  const { pattern = "", ...others } = made;
  return UNREADABLE.test(pattern) ? withNote(others, `It must match the pattern ${pattern}`) : made;
}

/** @param {Record<string, any>} schema @param {string} note */
const withNote = (schema, note) => ({ ...schema, description: `${schema.description ?? ""} ${note}`.trim() });
