// Only type-checked: the module as a React page uses it, imported by its package name.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { useEffect, useSyncExternalStore } from "react";
import { type ComponentTool, Controller } from "toolbus";
import { z } from "zod";

const controller = new Controller({
  bridge: { url: "/agent", token: async () => (await fetch("/token", { method: "POST" })).text() },
});
const transport = new DefaultChatTransport(controller.transportOptions());

const show: ComponentTool<number[], unknown, { totals: number[] }> = {
  output: z.object({ totals: z.array(z.number()) }),
  toProps: (output) => output.totals,
};

export function SalesChart() {
  useEffect(() => controller.mount("sales-chart", { show }), []);
  const { subscribe, getSnapshot } = controller.store<number[]>("sales-chart");
  const snapshot = useSyncExternalStore(subscribe, getSnapshot, getSnapshot);
  if (snapshot.status === "failure") return <p>{snapshot.error.message}</p>;
  return <p>{snapshot.status === "success" ? snapshot.props.join(", ") : snapshot.status}</p>;
}

export function Chat() {
  const { messages, sendMessage, addToolApprovalResponse } = useChat({
    transport,
    onToolCall: controller.handleToolCall,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const parts = messages.flatMap((message) => message.parts);
  useEffect(() => controller.connect(), []);
  useEffect(() => parts.forEach(controller.applyToolPart), [messages]);
  return (
    <>
      {parts.filter(isToolUIPart).map(
        (part) =>
          part.state === "approval-requested" && (
            <button key={part.toolCallId} onClick={() => addToolApprovalResponse({ id: part.approval.id, approved: true })}>
              Approve {JSON.stringify(part.input)}
            </button>
          ),
      )}
      <button onClick={() => sendMessage({ text: "Show the sales." })}>Ask</button>
    </>
  );
}
