"""Conversations: chat templates and tool calls."""
