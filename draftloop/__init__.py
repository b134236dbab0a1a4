"""draftloop serves a language model and makes it faster, without changing its output."""

from draftloop.api import distill
from draftloop.errors import UserError

__all__ = ["UserError", "distill"]
