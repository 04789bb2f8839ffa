"""Reads the `KEELSON_<TABLE>_<KEY>` variables that override keys of `config.toml`."""

import tomllib
from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource


class TableOverrides(EnvSettingsSource):
    """Call it for the keys of one table that `env` sets. The values are not validated yet."""

    def __init__(self, table: Any, prefix: str, env: Mapping[str, str]) -> None:
        # The library matches lower-case field names, and only upper-case variables count.
        super().__init__(table, case_sensitive=True, env_prefix=prefix.lower())
        self.env_vars = {name.lower(): value for name, value in env.items() if name.isupper()}

    def prepare_field_value(
        self, field_name: str, field: FieldInfo, value: Any, value_is_complex: bool
    ) -> Any:
        """Parse a value as TOML, like the file's. Text needs no quotes."""
        try:
            return value and tomllib.loads(f"value = {value}")["value"]
        except ValueError:
            return value
