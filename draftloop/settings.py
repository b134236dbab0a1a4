"""The base of every group of settings."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from draftloop.errors import UserError


class Settings(BaseModel):
    """Frozen, and strict about unknown keys, so that a typo cannot pass for a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Build from a user's values. The error names each key at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = [
                f"{prefix}{'.'.join(map(str, fault['loc']))}: "
                + ("no such setting" if fault["type"] == "extra_forbidden" else fault["msg"])
                for fault in error.errors()
            ]
            raise UserError("; ".join(faults) + ".") from None
