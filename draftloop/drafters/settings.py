"""The base of every group of settings.

Groups are plain dataclasses, so that the engine runs where pydantic is not installed. Values from
a user go through `checked`, which is where pydantic enforces the types and limits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from draftloop.errors import UserError

T = TypeVar("T")


def limited(default: T, **limits: Any) -> T:
    """A field with pydantic's constraints, such as `ge=1`."""
    return field(default=default, metadata=limits)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field, limited))
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)


class Settings(_Frozen):
    """A frozen group of settings. It refuses unknown keys, so a typo cannot pass unseen."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Build from a user's values. The error names each key at fault."""
        from pydantic import ValidationError

        try:
            group: Any = cls
            return _validator(group).validate_python(dict(values))
        except ValidationError as error:
            faults = error.errors()
        unknown = "unexpected_keyword_argument"
        reasons = [
            f"{prefix}{'.'.join(map(str, fault['loc']))}: "
            + ("no such setting" if fault["type"] == unknown else fault["msg"])
            for fault in faults
        ]
        raise cls._refusal("; ".join(reasons) + ".", str(faults[0]["loc"][0]))

    @staticmethod
    def _refusal(message: str, field: str) -> UserError:
        return UserError(message)


@cache
def _validator(group: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(group)
