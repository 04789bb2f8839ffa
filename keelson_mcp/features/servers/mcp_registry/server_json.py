"""The parts of a registry's `server.json` that we use. All of its text is a stranger's."""

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

NAME = r"^[a-zA-Z0-9.-]+/[a-zA-Z0-9._-]+$"


class _Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        """A registry written in Go sends null for an empty list."""
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Input(_Model):
    """An argument, a variable or a header, or one of the `{variables}` in its value."""

    type: str = ""
    name: str = ""
    value_hint: str = ""
    description: str = ""
    format: str = "string"
    is_required: bool = False
    is_secret: bool = False
    value: str | None = None
    default: str | None = None
    choices: list[str] = []
    variables: dict[str, "Input"] = {}


class Transport(_Model):
    type: str
    url: str = ""
    headers: list[Input] = []
    variables: dict[str, Input] = {}


class Package(_Model):
    registry_type: str
    registry_base_url: str = ""
    identifier: str
    version: str = ""
    file_sha256: str = ""
    transport: Transport
    runtime_arguments: list[Input] = []
    package_arguments: list[Input] = []
    environment_variables: list[Input] = []


class ServerJson(_Model):
    name: str = Field(pattern=NAME)
    description: str = ""
    version: str
    packages: list[Package] = []
    remotes: list[Transport] = []

    @property
    def kinds(self) -> list[str]:
        """The ways in which it is published."""
        return [
            *dict.fromkeys(each.registry_type for each in self.packages),
            *["remote"] * bool(self.remotes),
        ]


class _Official(_Model):
    status: str = "active"


class _Meta(_Model):
    official: _Official = Field(default=_Official(), alias="io.modelcontextprotocol.registry/official")


class Published(_Model):
    server: ServerJson
    meta: _Meta = Field(default=_Meta(), alias="_meta")

    @property
    def status(self) -> str:
        """`active`, `deprecated` or `deleted`."""
        return self.meta.official.status


class _Paging(_Model):
    next_cursor: str = ""


class Page(_Model):
    servers: list[object] = []
    """Parsed one by one, so that a faulty one does not hide the others."""
    metadata: _Paging = _Paging()
