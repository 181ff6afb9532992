// A whole React page with `useChat`. tests/bridge/test_react.py bundles it and runs it in Chromium.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { StrictMode, useEffect, useState, useSyncExternalStore } from "react";
import { createRoot } from "react-dom/client";
import { type ComponentTool, Controller } from "toolbus";
import { z } from "zod";

const controller = new Controller({
  bridge: { url: "/agent", token: async () => (await fetch("/token", { method: "POST" })).text() },
});
const transport = new DefaultChatTransport(controller.transportOptions());

const show: ComponentTool<string[], unknown, { points: string[] }> = {
  output: z.object({ points: z.array(z.string()) }),
  toProps: (output) => output.points,
};
const chartTools = { show, narrow: show };
const formTools = { pay: {} };

function Panel({ id, tools }: { id: string; tools: Record<string, ComponentTool> }) {
  useEffect(() => controller.mount(id, tools), [id, tools]);
  const { subscribe, getSnapshot } = controller.store(id);
  const { status, props, error } = useSyncExternalStore(subscribe, getSnapshot, getSnapshot);
  return <p id={id}>{error ? error.code : status === "success" ? JSON.stringify(props) : status}</p>;
}

/** This one's tool runs in the browser. */
function Note() {
  const [numbers, setNumbers] = useState<number[]>([]);
  useEffect(() => {
    const execute = ({ n }: { n: number }) => (setNumbers((all) => [...all, n]), { added: n });
    return controller.mount("note", { append: { execute } });
  }, []);
  return <p id="note">{numbers.join(" ")}</p>;
}

function Chat() {
  const { messages, setMessages, status, sendMessage, stop, addToolApprovalResponse } = useChat({
    transport,
    resume: true,
    onToolCall: controller.handleToolCall,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const parts = messages.flatMap((message) => message.parts);
  useEffect(() => controller.connect(), []);
  useEffect(() => parts.forEach(controller.applyToolPart), [messages]);

  // The server's transcript: what was said before this page loaded, and what happens in other tabs.
  const stored = useSyncExternalStore(controller.chat.subscribe, controller.chat.getSnapshot);
  const streaming = status === "submitted" || status === "streaming";
  useEffect(() => void (streaming || setMessages(controller.chat.merge)), [stored, streaming]);

  return (
    <form id="chat" data-status={status} data-live={stored.live} action={(form) => void sendMessage({ text: String(form.get("text")) })}>
      {parts.map((part, index) => {
        if (part.type === "text" && !part.providerMetadata?.toolbus?.withdrawn) return <blockquote key={index}>{part.text}</blockquote>;
        if (!isToolUIPart(part) || part.state !== "approval-requested") return null;
        return [true, false].map((approved) => (
          <button type="button" key={`${approved}`} onClick={() => addToolApprovalResponse({ id: part.approval.id, approved })}>
            {approved ? "Approve" : "Deny"} {JSON.stringify(part.input)}
          </button>
        ));
      })}
      <input name="text" aria-label="Your message" />
      <button>Send</button>
      <button type="button" onClick={stop}>Stop</button>
    </form>
  );
}

function App() {
  const [open, setOpen] = useState(true);
  return (
    <>
      <Panel id="chart" tools={chartTools} />
      <Panel id="form" tools={formTools} />
      <Note />
      {open && <Chat />}
      <button onClick={() => setOpen(false)}>Leave</button>
    </>
  );
}

createRoot(document.body.appendChild(document.createElement("main"))).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
