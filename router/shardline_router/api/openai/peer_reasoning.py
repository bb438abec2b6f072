"""The ways in which other providers' chat completions ask for reasoning."""

from typing import Any, Literal

from pydantic import Field

from shardline_router.http.body import Fields, Integer

_SEPARATES = {"none": False, "raw": False, "deepseek": True, "parsed": True, "hidden": True}


class Reasoning(Fields):
    effort: str | None = Field(None, description="As `reasoning_effort`.")
    enabled: bool | None = Field(None, description="false is an effort of none.")
    max_tokens: Integer | None = Field(None, ge=-1, description="As `thinking_budget`.")
    exclude: bool = Field(False, description="Leave the reasoning out of the reply.")


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = Field(
        None, description="disabled is an effort of none."
    )
    budget_tokens: Integer | None = Field(None, ge=-1, description="As `thinking_budget`.")


class PeerReasoning(Fields):
    reasoning: Reasoning | bool | None = Field(None, description="As OpenRouter has it.")
    thinking: Thinking | bool | None = Field(None, description="As DeepSeek and Z.ai have it.")
    reasoning_format: (
        Literal["auto", "none", "deepseek", "deepseek-legacy", "raw", "parsed", "hidden"] | None
    ) = Field(None, description="As llama.cpp and Groq have it.")

    def reasoning_fields(self) -> dict[str, Any]:
        """What these fields say, under the names of our own."""
        reasoning, thinking = self.reasoning, self.thinking
        if not isinstance(reasoning, Reasoning):
            reasoning = Reasoning.model_validate({"enabled": reasoning})
        if not isinstance(thinking, Thinking):
            kind = None if thinking is None else "enabled" if thinking else "disabled"
            thinking = Thinking.model_validate({"type": kind})
        effort = reasoning.effort
        if reasoning.enabled is False or thinking.type == "disabled":
            effort = "none"
        elif reasoning.enabled or thinking.type == "enabled":
            effort = effort or "medium"
        budget = thinking.budget_tokens if reasoning.max_tokens is None else reasoning.max_tokens
        hides = reasoning.exclude or self.reasoning_format == "hidden"
        fields = {
            "reasoning_effort": effort,
            "thinking_budget": budget,
            "separate_reasoning": _SEPARATES.get(self.reasoning_format or ""),
            "include_reasoning": False if hides else None,
        }
        return {name: value for name, value in fields.items() if value is not None}
