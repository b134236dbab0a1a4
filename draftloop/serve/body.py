"""The base of every JSON body, and of its parts."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from draftloop.chat.nesting import NESTING, too_deep
from draftloop.errors import RequestError


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if value is not None}
        return values

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            values = from_json(raw)
        except ValueError as error:
            raise RequestError(f"The body: Invalid JSON: {error}.") from None
        for name, value in values.items() if isinstance(values, dict) else ():
            if too_deep(value):
                raise RequestError(f"{name[:64]}: it is nested over {NESTING} deep.", name[:64])
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            path = ".".join(str(part)[:64] for part in fault["loc"] if "[" not in str(part))
            field = str(fault["loc"][0]) if fault["loc"] else None
            raise RequestError(f"{path or 'The body'}: {fault['msg']}.", field) from None
