// Only type-checked: both versions of the AI SDK take what the controller gives, and its types are not `any`.
import * as ai7 from "ai";
import * as ai6 from "ai6";
import { Controller } from "toolbus";

declare const controller: Controller;

new ai6.DefaultChatTransport(controller.transportOptions());
export const init: ai6.ChatInit<ai6.UIMessage> = { onToolCall: controller.handleToolCall };
export const tools6: ai6.ToolSet = controller.tools();
export const tools7: ai7.ToolSet = controller.tools();

// @ts-expect-error There are no props until a call has succeeded.
controller.store<string>("note").getSnapshot().props.length;
// @ts-expect-error A bridge needs a token.
new Controller({ bridge: { url: "/agent" } });
