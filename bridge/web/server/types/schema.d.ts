/** A tool's schema in a form that providers take, by the same rules as in Python. */
/** The bus still checks each call against the whole schema. @param {Record<string, any>} schema */
export declare function offeredSchema(schema: Record<string, any>): any;
