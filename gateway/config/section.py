"""What every group of settings is built from."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag
from pydantic.fields import FieldInfo


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, hide_input_in_errors=True)


def setting(default: Any, description: str) -> Any:
    """A default is written as a user would write it."""
    return Field(default=default, description=description)


def settings_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """By their names in the file, some of which are reserved words in Python."""
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _shape(value: object) -> str:
    return "<mapping>" if isinstance(value, dict) else "<list>" if isinstance(value, list | tuple) else "<value>"


# Chooses among a union's members by the YAML's shape, so that a mistake gets one message and not three.
BY_SHAPE = Discriminator(_shape, custom_error_type="shape", custom_error_message="can't be written in this form")
VALUE, LIST, MAPPING = Tag("<value>"), Tag("<list>"), Tag("<mapping>")
NOT_EMPTY = Field(min_length=1)
