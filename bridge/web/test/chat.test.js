// The real AI SDK clients against a real bridge. tests/bridge/test_web.py starts it, with the catalog of rig.py.
import assert from "node:assert/strict";
import { createHmac, randomUUID } from "node:crypto";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import { Controller, readEvents, ToolError } from "../src/toolbus.js";

const { BRIDGE_URLS, BRIDGE_SECRET } = process.env;
const URLS = BRIDGE_URLS.split(" ");
const APPLIED = { status: "applied" };

function mint(chat, seconds = 300) {
  const claims = { aud: "toolbus-bridge", sub: "ada", chat, exp: Date.now() / 1000 + seconds };
  const signed = [{ alg: "HS256" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${createHmac("sha256", BRIDGE_SECRET).update(signed).digest("base64url")}`;
}

async function until(holds) {
  for (const end = Date.now() + 30_000; !holds(); await sleep(10)) assert.ok(Date.now() < end, `Never true: ${holds}`);
}

for (const name of ["ai6", "ai"]) {
  describe(`with ${name}`, { concurrency: 4 }, async () => {
    const sdk = await import(name);
    class Chat extends sdk.AbstractChat {}

    function openTab(context, { id = randomUUID(), messages = [], execute, connect = true, fetch: send = fetch, ...rest } = {}) {
      const [errors, runs, posts] = [[], [], []];
      let requests = 0;
      const bridge = {
        url: URLS[0],
        token: rest.token ?? (() => mint(id)),
        // Each request goes to the other copy than the last.
        fetch: (url, init) => {
          if (url.endsWith("/chat")) posts.push(init.body);
          return send(url.replace(URLS[0], URLS[requests++ % 2]), init);
        },
      };
      const controller = new Controller({ bridge, authorize: rest.authorize, onError: (error) => errors.push(error) });
      const points = { output: z.object({ points: z.array(z.string()).max(50) }), toProps: (output) => output.points };
      const note = { execute: (input, call) => (runs.push(input.n), execute ? execute(input, call) : input) };
      controller.mount("chart", { show: points, count: points, broken: points });
      controller.mount("twin", { show: points });
      controller.mount("form", { pay: {}, "pay-large": {}, "pay-once": {}, order: {} });
      let unmount = controller.mount("note", { display: note, append: note });
      const render = (all) => {
        state.messages = all;
        for (const { parts } of all) for (const part of parts) controller.applyToolPart(part);
        unmount();
        unmount = controller.mount("note", { display: note, append: note });
      };
      const state = {
        status: "ready",
        messages: structuredClone(messages),
        pushMessage: (message) => render([...state.messages, structuredClone(message)]),
        popMessage: () => render(state.messages.slice(0, -1)),
        replaceMessage: (index, message) => render(state.messages.with(index, structuredClone(message))),
        snapshot: (value) => structuredClone(value),
      };
      render(state.messages);
      const chat = new Chat({
        state,
        transport: new sdk.DefaultChatTransport(controller.transportOptions()),
        onToolCall: controller.handleToolCall,
        sendAutomaticallyWhen: sdk.lastAssistantMessageIsCompleteWithApprovalResponses,
      });
      const close = connect ? controller.connect() : () => {};
      context.after(close);
      /** The model's last words are the results that it has been shown. */
      const told = async () => {
        await until(() => chat.error || (chat.status === "ready" && chat.lastMessage.parts.at(-1).type === "text"));
        assert.ifError(chat.error);
        return JSON.parse(chat.lastMessage.parts.at(-1).text);
      };
      const post = (...steps) => chat.sendMessage({ text: JSON.stringify(steps) });
      const ask = (...steps) => post(...steps).then(told);
      const of = (component) => controller.store(component).getSnapshot();
      const calls = () => chat.lastMessage.parts.filter(sdk.isToolUIPart);
      return { id, ask, calls, chat, close, controller, errors, of, post, posts, runs, told };
    }

    test("one response updates two components, and their data stays out of the transcript", async (context) => {
      const tab = openTab(context);
      assert.deepEqual(await tab.ask([["chart.show", { n: 2 }], ["twin.show", { n: 0 }]]), [APPLIED, APPLIED]);
      await until(() => tab.of("chart").status === "success" && tab.of("twin").status === "empty");
      assert.deepEqual([tab.of("chart").props, tab.of("form").status], [["point-0", "point-1"], "idle"]);
      assert.doesNotMatch(JSON.stringify(tab.chat.messages), /point-0/);
      await sdk.validateUIMessages({ messages: tab.chat.messages });
      assert.match(JSON.stringify(await sdk.convertToModelMessages(tab.chat.messages)), /"status":"applied"/);
    });

    test("a stock transport needs only the token and the manifest", async (context) => {
      const { id, chat, controller, ask } = openTab(context);
      const headers = { authorization: `Bearer ${mint(id)}` };
      chat.transport = new sdk.DefaultChatTransport({ api: `${URLS[0]}/v1/chat`, headers, body: { manifest: controller.manifest() } });
      assert.deepEqual(await ask([["chart.count", { n: 2 }]]), [{ count: 2 }]);
    });

    test("a stock resume after a reload replaces the half of a reply with the whole", async (context) => {
      const first = openTab(context);
      await first.ask([["chart.count", { n: 2 }]]);
      const whole = structuredClone(first.chat.messages);
      const half = structuredClone(whole);
      Object.assign(half[1].parts.at(-1), { text: "[", state: "streaming" });
      const { chat } = openTab(context, { id: first.id, messages: half });
      chat.transport = new sdk.DefaultChatTransport({ api: `${URLS[1]}/v1/chat`, headers: { authorization: `Bearer ${mint(first.id)}` } });
      await chat.resumeStream();
      assert.deepEqual(chat.messages, whole);
    });

    test("a stream that breaks after every chunk, and an approval that gets a 503, give the same reply", async (context) => {
      let [breaks, refused] = [0, 0];
      const oneChunk = async (url, init) => {
        if (!url.includes("/chat")) return fetch(url, init);
        if (url.endsWith("/chat") && init.body.includes("approval-responded") && !refused++) return new Response("busy", { status: 503 });
        const response = await fetch(url, init);
        for await (const { data } of readEvents(response)) return new Response(`data: ${data}\n\n`, (breaks++, response));
      };
      const replies = await Promise.all(
        [fetch, oneChunk].map(async (send) => {
          const tab = openTab(context, { fetch: send });
          await tab.post([["form.pay", { cents: 5 }], ["chart.count", { n: 1 }]], [["payments", {}]]);
          await tab.chat.addToolApprovalResponse({ id: tab.calls()[0].approval.id, approved: true });
          assert.deepEqual(await tab.told(), [APPLIED, { count: 1 }, [5]]);
          await sdk.validateUIMessages({ messages: tab.chat.messages });
          return tab.chat.lastMessage.parts.map(({ type, state, text, output }) => [type, state, text, output]);
        }),
      );
      assert.deepEqual(replies[1], replies[0]);
      assert.ok(breaks > 20 && refused > 1);
    });

    test("stop() ends a turn whose answer never reached the page", async (context) => {
      const deaf = async (url, init) => (url.endsWith("/chat") ? Promise.reject(await fetch(url, init)) : fetch(url, init));
      const tab = openTab(context, { fetch: deaf });
      const posted = tab.post([["chart.show", { n: 1, gated: true }]]);
      await until(() => tab.of("chart").status === "loading");
      await Promise.all([tab.chat.stop(), posted]);
      await until(() => tab.of("chart").error?.code === "cancelled");
    });

    test("the stored chat brings another tab's messages and answers into useChat, and an edit takes them out", async (context) => {
      const tab = openTab(context);
      const { chat: stored, deny } = openTab(context, { id: tab.id }).controller;
      stored.subscribe(() => {});
      await tab.post([["form.pay", { cents: 5 }]]);
      await until(() => stored.getSnapshot().status === "awaiting-approval");
      await deny(tab.calls()[0].toolCallId, { message: "Too much." });
      await until(() => stored.getSnapshot().status === "ready");
      const older = { id: "older", role: "user", parts: [{ type: "text", text: "[]" }] };
      const merged = stored.merge([older, ...tab.chat.messages]);
      assert.deepEqual([merged.length, JSON.parse(merged[2].parts.at(-1).text)[0].error.message], [3, "Too much."]);
      assert.equal(stored.merge(merged), merged);
      await sdk.validateUIMessages({ messages: merged });
      await tab.chat.sendMessage({ text: "[]", messageId: merged[1].id });
      await until(() => stored.getSnapshot().messages[1]?.parts.at(-1).text === "[]");
      assert.deepEqual(stored.merge(merged).map(({ parts }) => parts.at(-1).text), ["[]", "[]", "[]"]);
    });

    test("a component shows a flow as waiting or paused, and not as failed", async (context) => {
      const tab = openTab(context);
      await tab.ask([["form.order", {}]]);
      await until(() => tab.of("form").flow?.waitingFor[0].kind === "question");
      await tab.controller.reply(tab.of("form").flow.waitingFor[0].id, 7);
      await until(() => tab.of("form").flow?.waitingFor[0]?.input?.cents === 7);
      await tab.ask([["form.order", { broken: true }]]);
      await until(() => tab.of("form").flow?.state === "paused");
      assert.equal(tab.of("form").status, "loading");
    });

    test("call_1 in two turns runs twice, and each shows its own result after a reload", async (context) => {
      const first = openTab(context);
      await first.ask([["chart.count", { n: 1 }]]);
      await first.ask([["twin.show", { n: 2 }]]);
      for (const options of [{ messages: first.chat.messages, connect: false }, {}]) {
        const tab = openTab(context, { id: first.id, ...options });
        await until(() => tab.of("chart").props?.length === 1 && tab.of("twin").props?.length === 2);
      }
      assert.deepEqual(await openTab(context, { id: first.id, messages: first.chat.messages }).ask(), [{ count: 1 }, APPLIED]);
    });

    for (const approved of [true, false]) {
      test(`a call that the user ${approved ? "approves runs once" : "denies never runs"}, in the same message`, async (context) => {
        const tab = openTab(context);
        await tab.post([["form.pay", { cents: 5 }], ["chart.show", { n: 1 }]], [["payments", {}]]);
        assert.deepEqual([tab.of("form").status, tab.of("form").approval.input], ["loading", { cents: 5 }]);
        await tab.chat.addToolApprovalResponse({ id: tab.calls()[0].approval.id, approved });
        const [result, , payments] = await tab.told();
        assert.deepEqual([result.status, payments], approved ? ["applied", [5]] : ["denied", []]);
        assert.deepEqual([tab.chat.messages.length, tab.posts.length], [2, 2]);
        assert.equal(tab.calls()[0].state, approved ? "output-available" : "output-denied");
        await until(() => (approved ? tab.of("form").props?.receipt === 5 : tab.of("form").error?.code === "approval-denied"));
        await sdk.validateUIMessages({ messages: tab.chat.messages });
      });
    }

    test("arguments that were changed in the transcript never run, and the client stops posting", async (context) => {
      const tab = openTab(context);
      await tab.post([["form.pay", { cents: 5 }]], [["payments", {}]]);
      const [part] = tab.calls();
      part.input = { cents: 5000 };
      assert.equal(tab.controller.applyToolPart(part).code, "adapter-failed");
      await tab.chat.addToolApprovalResponse({ id: part.approval.id, approved: true });
      assert.deepEqual([(await tab.told())[1], tab.posts.length], [[], 2]);
      assert.match(tab.calls()[0].errorText, /adapter-failed/);
    });

    test("when another tab has approved first, its answer stands", async (context) => {
      const tab = openTab(context);
      await tab.post([["form.pay", { cents: 5 }]], [["payments", {}]]);
      const other = openTab(context, { id: tab.id });
      await until(() => other.of("form").approval);
      await other.controller.approve(other.of("form").callId);
      await assert.rejects(other.controller.deny(other.of("form").callId), { code: "adapter-failed" });
      await tab.chat.addToolApprovalResponse({ id: tab.calls()[0].approval.id, approved: false });
      assert.deepEqual(await tab.told(), [APPLIED, [5]]);
    });

    test("regenerating writes a new answer from the same calls", async (context) => {
      const tab = openTab(context);
      await tab.ask([["form.pay-large", { cents: 5 }]]);
      await tab.chat.regenerate();
      assert.deepEqual(await tab.told(), [APPLIED]);
      assert.deepEqual((await tab.ask([["payments", {}]])).at(-1), [5]);
    });

    test("a part that contradicts an outcome is adapter-failed and changes nothing", async (context) => {
      const tab = openTab(context);
      await tab.ask([["chart.count", { n: 1, gated: false }]]);
      await until(() => tab.of("chart").status === "success");
      const [[part], shown] = [tab.calls(), tab.of("chart")];
      assert.equal(tab.controller.applyToolPart({ ...part, input: { n: 1, gated: false } }), undefined);
      for (const change of [{ output: { count: 9 } }, { state: "output-denied" }]) {
        assert.equal(tab.controller.applyToolPart({ ...part, ...change }).code, "adapter-failed");
      }
      assert.equal(tab.of("chart"), shown);
    });

    test("a tool's failure, and an output that the page cannot use, are redacted failures", async (context) => {
      const tab = openTab(context);
      await tab.ask([["chart.broken", {}], ["twin.show", { n: 51 }]]);
      await until(() => tab.of("chart").error?.code === "tool-failed" && tab.of("twin").error?.code === "invalid-output");
      assert.doesNotMatch(JSON.stringify([tab.chat.messages, tab.of("chart")]), /planted/);
    });

    test("nine browser calls, with re-renders, replayed events and two tabs, are nine runs", async (context) => {
      const fromTheStart = (url, init) => {
        if (url.endsWith("/events")) init.headers.set("last-event-id", "0");
        return fetch(url, init);
      };
      const tab = openTab(context, { fetch: fromTheStart });
      const other = openTab(context, { id: tab.id });
      const numbers = [1, 2, 3, 4, 5, 6, 7, 8, 9];
      assert.deepEqual(await tab.ask(...numbers.map((n) => [["note.append", { n }]])), numbers.map(() => APPLIED));
      await until(() => tab.of("note").props?.n === 9 && other.of("note").props?.n === 9);
      assert.deepEqual([[...tab.runs, ...other.runs].sort(), tab.errors, other.errors], [numbers, [], []]);
    });

    test("a browser call outlasts the lease, and an answer that is lost on the way is sent again", async (context) => {
      let lost = 0;
      const lossy = async (url, init) => {
        const response = await fetch(url, init);
        return url.endsWith("/answer") && !lost++ ? Promise.reject(new TypeError("fetch failed")) : response;
      };
      const tab = openTab(context, { fetch: lossy, execute: (input) => sleep(5000, input) });
      assert.deepEqual(await tab.ask([["note.append", { n: 1 }]]), [APPLIED]);
      await until(() => lost === 2);
      assert.deepEqual([tab.runs, tab.errors], [[1], []]);
    });

    test("what a browser tool throws, and the host's refusal, reach the model as codes", async (context) => {
      const execute = ({ n }) => {
        if (n === 4) return NaN;
        throw n === 1 ? new Error("planted-password") : new ToolError("It is full.", { code: "full" });
      };
      const tab = openTab(context, { execute, authorize: ({ input }) => input.n !== 3 });
      const told = await tab.ask([1, 2, 3, 4].map((n) => ["note.display", { n }]));
      assert.deepEqual(told.map(({ error }) => error.code), ["tool-failed", "full", "policy-denied", "tool-failed"]);
      assert.doesNotMatch(JSON.stringify(told), /planted/);
      assert.deepEqual(tab.runs.sort(), [1, 2, 4]);
    });

    test("a cancel aborts a browser tool's signal", async (context) => {
      const execute = (_input, { signal }) => sleep(60_000, null, { signal });
      const tab = openTab(context, { execute });
      const asked = tab.ask([["note.display", { n: 1 }]]);
      await until(() => tab.runs.length);
      await tab.controller.cancel(tab.of("note").callId);
      assert.equal((await asked)[0].status, "cancelled");
    });

    test("stop() cancels a browser tool, and the same turn can then be regenerated", async (context) => {
      const tab = openTab(context, { execute: (_input, { signal }) => sleep(60_000, null, { signal }) });
      const posted = tab.post([["note.display", { n: 1 }]], [["chart.count", { n: 1 }]]);
      await until(() => tab.runs.length && tab.calls().length);
      await tab.chat.stop();
      await posted;
      await tab.chat.regenerate();
      const [first, second] = await tab.told();
      assert.deepEqual([first.status, second, tab.errors], ["cancelled", { count: 1 }, []]);
    });

    test("a replay through a business id updates the component, in another chat and after a newer call", async (context) => {
      const [first, second] = [randomUUID(), randomUUID()].map((id) => `quick-${id}`);
      const [tab, other] = [openTab(context), openTab(context)];
      for (const [where, bill] of [[tab, first], [tab, second], [tab, first], [other, second]]) {
        await where.ask([["form.pay-once", { bill }]]);
        await until(() => where.of("form").props?.receipt === bill);
      }
      const reloaded = openTab(context, { id: tab.id, messages: tab.chat.messages });
      await until(() => reloaded.of("form").props?.receipt === first);
      assert.deepEqual((await tab.ask([["payments", {}]])).at(-1), [first, second]);
    });

    test("a chat whose pictures add up to more than a request holds goes on", async (context) => {
      const picture = { type: "file", mediaType: "image/png", url: `data:image/png;base64,${"A".repeat(4_500_000)}` };
      const messages = ["a", "b"].map((id) => ({ id, role: "user", parts: [picture] }));
      const tab = openTab(context, { messages });
      assert.deepEqual(await tab.ask(), []);
      assert.deepEqual(JSON.parse(tab.posts[0]).messages.map(({ id }) => id), ["b", tab.chat.messages[2].id]);
    });

    test("a token function that returns JSON or a login page is named as the cause", async (context) => {
      for (const text of [JSON.stringify(mint("a")), "<h1>Log in</h1>"]) {
        const tab = openTab(context, { token: () => text });
        await tab.post();
        await until(() => tab.errors.length);
        assert.deepEqual([tab.chat.error.code, tab.errors[0].code], ["no-token", "no-token"]);
      }
    });

    test("a token that has run out is renewed", async (context) => {
      const [id, lifetimes] = [randomUUID(), [-5]];
      assert.deepEqual(await openTab(context, { id, token: () => mint(id, lifetimes.pop()) }).ask(), []);
    });
  });
}
