"""The options of a node that have keys of their own, such as `retry`, and the types that all keys share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import EntryType


def check_schema(schema: Json) -> Json:
    from jsonschema import Draft202012Validator, SchemaError, validators

    try:
        dialect = schema if isinstance(schema.get("$schema"), str) else {}
        validators.validator_for(dialect, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"it is not a JSON Schema at {error.json_path}: {error.message[:200]}") from None
    return schema


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Schema = Annotated[Json, AfterValidator(check_schema)]
_Note = Annotated[Text, StringConstraints(max_length=4096)]
_Count = Annotated[int, Field(ge=1)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Retry(Part):
    max_attempts: int = Field(ge=1, le=5, description="Tries after the first.")
    delay_ms: float = Field(default=3000, ge=1000, le=60_000, description="It doubles with each try.")
    on_error: Literal["transient", "all"] = "transient"


class Loop(Part):
    prompt: Text
    until: Text = Field(description="The word with which the model says that it is done.")
    max_iterations: _Count
    fresh_context: bool = Field(default=False, description="Start each pass in a new session.")
    until_bash: Text | None = Field(
        default=None, description="Run after each pass. Exit status 0 ends the loop."
    )
    interactive: bool = Field(default=False, description="Pause between passes, showing `gate_message`.")
    gate_message: Text | None = None


class OnReject(Part):
    prompt: Text = Field(description="Run after a rejection, with `$REJECTION_REASON`, before asking again.")
    max_attempts: int = Field(default=3, ge=1, le=10)


class Approval(Part):
    message: Text
    capture_response: bool = Field(default=True, description="The answer's text is the node's output.")
    on_reject: OnReject | None = None


class Entities(Part):
    repos: tuple[Text, ...] = ()
    files: tuple[Text, ...] = ()
    cves: tuple[Text, ...] = ()
    topics: tuple[Text, ...] = ()


class Limits(Part):
    maxItems: _Count | None = None
    recencyDays: _Count | None = None


class Recall(Part):
    query: Text
    entities: Entities | None = None
    limits: Limits | None = None


class SourceRef(Part):
    kind: Text
    uri: Text
    title: Text | None = None
    sourceTimestamp: Text | None = None


class Writeback(Part):
    on: Literal["success", "always"] = "success"
    type: EntryType
    summary: _Note
    content: _Note
    sourceRefs: tuple[SourceRef, ...] = ()
    confidence: float | None = Field(default=None, ge=0, le=1)
    staleAfterDays: _Count | None = None


class Memory(Part):
    recall: Recall | None = None
    writeback: Writeback | None = None


class Notebook(Part):
    append: Text
    section: Text | None = None
    on: Literal["success", "always"] = "success"
