// The controller with a model in the same runtime, through the real AI SDK. It needs no server.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { createElement, useSyncExternalStore } from "react";
import { renderToStaticMarkup } from "react-dom/server";
import { z } from "zod";
import { Controller, modelName, ToolError } from "../src/toolbus.js";

const APPLIED = { status: "applied" };
const SHOW = modelName({ component: "chart", tool: "show" });

function setUp(tool = {}, options = {}) {
  const [errors, runs] = [[], []];
  const controller = new Controller({ authorize: () => true, onError: (error) => errors.push(error), ...options });
  const show = {
    description: "Show points.",
    input: z.object({ n: z.number().max(99) }),
    output: z.array(z.string()),
    execute: ({ n }) => (runs.push(n), Array.from({ length: n }, (_, at) => `point-${at}`)),
    ...tool,
  };
  const unmount = controller.mount("chart", { show });
  controller.mount("twin", { show });
  const tools = controller.tools({ turn: "t" });
  const run = (input, toolCallId = "call_1") => tools[SHOW].execute(input, { toolCallId, messages: [] });
  return { controller, errors, runs, run, show, unmount, snapshot: controller.store("chart").getSnapshot };
}

test("a name is the one that the bridge makes", () => {
  assert.equal(modelName({ component: "sales-chart", tool: "show" }), "sales_chart_show_aa723341");
  for (const [component, tool, name] of JSON.parse(process.env.BRIDGE_NAMES ?? "[]")) {
    assert.equal(modelName({ component, tool }), name);
  }
});

test("the manifest holds the addresses that are mounted, and nothing else", () => {
  const { controller, unmount } = setUp();
  unmount();
  assert.deepEqual(controller.manifest(), { version: "1", components: [{ id: "twin", tools: ["show"] }] });
  assert.throws(() => controller.mount("twin", {}), /already mounted/);
  assert.throws(() => controller.mount("x".repeat(201), {}), RangeError);
  for (let number = 1; number < 64; number++) controller.mount(`c${number}`, {});
  assert.throws(() => controller.mount("one more", {}), /at most 64/);
});

test("only the target goes through loading to success or empty, and a snapshot is stable", async () => {
  const { controller, run, snapshot } = setUp();
  const seen = [snapshot().status];
  controller.store("chart").subscribe(() => seen.push(snapshot().status));
  assert.deepEqual(await run({ n: 1 }), APPLIED);
  assert.deepEqual(snapshot().props, ["point-0"]);
  assert.equal(snapshot(), snapshot());
  await run({ n: 0 }, "call_2");
  assert.deepEqual(seen, ["idle", "loading", "success", "loading", "empty"]);
  assert.equal(controller.store("twin").getSnapshot().status, "idle");
});

test("React reads a store, and shows markup in it as text", async () => {
  const { controller, run } = setUp({ execute: () => ["<b>bold</b>"] });
  await run({ n: 1 });
  const { subscribe, getSnapshot } = controller.store("chart");
  const Chart = () => createElement("p", null, useSyncExternalStore(subscribe, getSnapshot, getSnapshot).props[0]);
  assert.equal(renderToStaticMarkup(createElement(Chart)), "<p>&lt;b&gt;bold&lt;/b&gt;</p>");
});

test("an older call's late output never overwrites a newer call", async () => {
  for (const newer of [{ n: 2 }, { n: "bad" }]) {
    let release;
    const { run, snapshot } = setUp({ execute: ({ n }) => (n === 1 ? new Promise((done) => (release = done)) : ["new"]) });
    const older = run({ n: 1 });
    await run(newer, "call_2");
    const shown = snapshot();
    while (!release) await null;
    release(["old"]);
    assert.deepEqual(await older, APPLIED);
    assert.equal(snapshot(), shown);
    assert.equal(shown.callId, "call_2");
  }
});

test("a replay does nothing whatever the order of keys, and a changed one is adapter-failed", async () => {
  const { run, runs, snapshot } = setUp();
  await Promise.all([run({ n: 1, other: 2 }), run({ other: 2, n: 1 })]);
  const first = snapshot();
  assert.equal((await run({ n: 2 })).error.code, "adapter-failed");
  assert.deepEqual(runs, [1]);
  assert.equal(snapshot(), first);
});

test("a long chat does not hit a wall", async () => {
  const { run, runs } = setUp();
  for (let number = 0; number < 10_000; number++) assert.deepEqual(await run({ n: 0 }, `call_${number}`), APPLIED);
  assert.equal(runs.length, 10_000);
});

const secretly = () => {
  throw new Error("planted-password");
};
for (const [code, input, tool, options] of [
  ["invalid-input", { n: 100 }],
  ["policy-denied", { n: 1 }, {}, { authorize: () => "yes" }],
  ["policy-error", { n: 1 }, {}, { authorize: secretly }],
  ["tool-failed", { n: 1 }, { execute: secretly }],
  ["invalid-output", { n: 1 }, { execute: () => "planted-password" }],
  ["invalid-output", { n: 1 }, { execute: () => [], toProps: secretly }],
  ["full", { n: 1 }, { execute: () => Promise.reject(new ToolError("It is full.", { code: "full" })) }],
]) {
  test(`${code} reaches the page and the model without its cause`, async () => {
    const { errors, run, runs, snapshot } = setUp(tool, options);
    const told = await run(input);
    assert.deepEqual([told.error.code, snapshot().status, snapshot().error.code, runs], [code, "failure", code, []]);
    assert.doesNotMatch(JSON.stringify([told, snapshot()]), /planted/);
    assert.equal(errors.length, Number(["policy-error", "tool-failed", "invalid-output"].includes(code)));
  });
}

test("nothing runs without a host that authorizes, a description or a mounted component", async () => {
  assert.throws(() => new Controller({}), /authorize/);
  assert.throws(() => setUp({ description: "" }), /no description/);
  const { run, runs, unmount } = setUp();
  unmount();
  assert.deepEqual([(await run({ n: 1 })).error.code, runs], ["out-of-scope", []]);
});

test("a component that is mounted again shows what it showed", async () => {
  const { controller, run, show, snapshot, unmount } = setUp();
  await run({ n: 1 });
  unmount();
  controller.mount("chart", { show });
  unmount();
  assert.deepEqual([snapshot().props, controller.manifest().components.length], [["point-0"], 2]);
});

for (const sdk of ["ai6", "ai"]) {
  describe(`with ${sdk}`, async () => {
    const { convertToModelMessages, readUIMessageStream, stepCountIs, streamText } = await import(sdk);
    const { convertArrayToReadableStream, MockLanguageModelV3 } = await import(`${sdk}/test`);

    /** One turn in which the model makes a call in each of its first steps, always under the same id. */
    async function turn(controller, inputs, options) {
      const left = [...inputs];
      const finish = { type: "finish", finishReason: { unified: "tool-calls" }, usage: { inputTokens: {}, outputTokens: {} } };
      const call = () => ({ type: "tool-call", toolCallId: "call_0", toolName: SHOW, input: JSON.stringify(left.shift()) });
      const model = new MockLanguageModelV3({
        doStream: async () => ({ stream: convertArrayToReadableStream([...(left.length ? [call()] : []), finish]) }),
      });
      const result = streamText({ model, tools: controller.tools(), prompt: "Go.", stopWhen: stepCountIs(5), ...options });
      let message;
      for await (message of readUIMessageStream({ stream: result.toUIMessageStream() })) {
        message.parts.forEach(controller.applyToolPart);
      }
      return { message, requests: model.doStreamCalls };
    }

    test("the model gets the schema and an acknowledgement, also from converted history", async () => {
      const { controller, runs, snapshot } = setUp();
      const { message, requests } = await turn(controller, [{ n: 1 }, { n: 2 }]);
      assert.equal(requests[0].tools[0].inputSchema.properties.n.maximum, 99);
      assert.deepEqual([runs, snapshot().status, snapshot().props.length], [[1, 2], "success", 2]);
      for (const history of [requests.at(-1).prompt, await convertToModelMessages([message])]) {
        assert.equal(JSON.stringify(history).match(/"status":"applied"/g).length, 2);
        assert.doesNotMatch(JSON.stringify(history), /point-0/);
      }
    });

    test("each step's call runs although the history is shortened, and runs once if the turn is repeated", async () => {
      const { controller, runs } = setUp();
      const prepareStep = ({ messages }) => ({ messages: [messages[0], ...messages.slice(1).slice(-2)] });
      const [first, second] = [controller.tools({ turn: "t" }), controller.tools({ turn: "t" })];
      for (const tools of [first, first, second]) {
        await turn(controller, [{ n: 1 }, { n: 1 }, { n: 1 }, { n: 2 }], { tools, prepareStep });
        assert.deepEqual(runs, [1, 1, 1, 2]);
      }
    });

    test("a projection is what the model sees", async () => {
      const { controller } = setUp({ projection: (points) => ({ count: points.length }) });
      assert.match(JSON.stringify((await turn(controller, [{ n: 3 }])).requests[1].prompt), /"count":3/);
    });

    test("a call that needs approval is loading and does not run, and its denial is a failure", async () => {
      const { controller, runs, snapshot } = setUp({ needsApproval: ({ n }) => n > 1 });
      const { message } = await turn(controller, [{ n: 2 }]);
      assert.deepEqual([runs, snapshot().status, snapshot().approval.input], [[], "loading", { n: 2 }]);
      controller.applyToolPart({ ...message.parts.at(-1), state: "output-denied" });
      assert.equal(snapshot().error.code, "approval-denied");
    });
  });
}
