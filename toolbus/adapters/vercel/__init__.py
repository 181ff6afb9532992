"""The chat endpoint for the Vercel AI SDK."""

from toolbus.adapters.vercel.chat import Asked, ChatModel, Exchange, Prompt, Question, Response, Say, VercelChat, Words

__all__ = ["Asked", "ChatModel", "Exchange", "Prompt", "Question", "Response", "Say", "VercelChat", "Words"]
