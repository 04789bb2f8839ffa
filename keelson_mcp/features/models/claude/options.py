"""A request's `thinking` and `hooks`, for Claude Code. A hook is a fixed answer, never a command."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Request
from keelson_mcp.contract.refusal import Refusal

HookEvent = Literal["PreToolUse", "PostToolUse", "PostToolUseFailure", "UserPromptSubmit", "Stop"]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _HookOutput(_Strict):
    """`updatedInput` is left out, since it would change a call after the policies had checked it."""

    hookEventName: HookEvent
    permissionDecision: Literal["allow", "deny"] | None = None
    permissionDecisionReason: str | None = None
    additionalContext: str | None = None


class _HookResponse(_Strict):
    hookSpecificOutput: _HookOutput | None = None
    systemMessage: str | None = None
    continue_: bool | None = Field(None, alias="continue")
    stopReason: str | None = None
    decision: Literal["block"] | None = None
    reason: str | None = None


class Hook(_Strict):
    matcher: str | None = None
    response: _HookResponse
    timeout: float | None = None

    @property
    def answer(self) -> Json:
        return self.response.model_dump(by_alias=True, exclude_none=True)


class _Thinking(_Strict):
    type: Literal["adaptive", "enabled", "disabled"]
    budgetTokens: Annotated[int, Field(ge=1024)] | None = None


class ClaudeOptions(_Strict):
    thinking: _Thinking | None = None
    hooks: dict[HookEvent, list[Hook]] = {}

    def flags(self, request: Request) -> list[str]:
        if request.effort == "none":
            return ["--thinking=disabled"]
        flags = [f"--effort={request.effort}"] if request.effort else []
        if self.thinking is None:
            return flags
        if self.thinking.type == "enabled" and self.thinking.budgetTokens:
            return [*flags, f"--max-thinking-tokens={self.thinking.budgetTokens}"]
        return [*flags, f"--thinking={self.thinking.type}"]


def parse(id: str, given: Json) -> ClaudeOptions:
    thinking = given.get("thinking")
    if isinstance(thinking, bool):
        thinking = "enabled" if thinking else "disabled"
    if isinstance(thinking, str):
        given = given | {"thinking": {"type": thinking}}
    try:
        return ClaudeOptions.model_validate(given)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        remedy = "A hook is `{matcher, response}`, and `thinking` is adaptive, enabled or disabled."
        raise Refusal("unsupported_option", f"The provider {id} cannot honour {problems}.", remedy) from None
