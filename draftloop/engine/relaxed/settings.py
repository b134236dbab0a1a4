"""The relaxed rules by name, and a rule with its options as a user writes it."""

from dataclasses import replace
from typing import Any, NamedTuple

from draftloop.engine.relaxed.base import RelaxedRule, spelled
from draftloop.engine.relaxed.bild import BigLittle
from draftloop.engine.relaxed.entropy import Entropy
from draftloop.engine.relaxed.judge import Judge
from draftloop.engine.relaxed.learned import LearnedRule
from draftloop.engine.relaxed.reflective import Reflective
from draftloop.engine.relaxed.reward import Reward
from draftloop.engine.relaxed.router import Router
from draftloop.engine.relaxed.specreason import SpecReason
from draftloop.errors import UserError

_ALL: tuple[type[RelaxedRule], ...]
_ALL = BigLittle, Entropy, Reflective, Judge, SpecReason, Reward, Router
RULES = {rule.name: rule for rule in _ALL}


class Setting(NamedTuple):
    kind: type[RelaxedRule]
    config: Any

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """Read `bild` or `bild:rollback=3,drafts=6`."""
        name, _, listed = text.partition(":")
        if name not in RULES:
            raise UserError(f"'{name}' is not a relaxed rule. Give one of {', '.join(RULES)}.")
        options = {k: v for k, _, v in (pair.partition("=") for pair in listed.split(",") if pair)}
        return cls(RULES[name], RULES[name].Config.checked(options, f"{name}:"))

    def __str__(self) -> str:
        return spelled(self.kind.name, self.config)

    @property
    def version(self) -> int | None:
        return getattr(self.config, "version", None)

    @property
    def floats(self) -> bool:
        """Whether it has a head, and leaves the head's version open."""
        return issubclass(self.kind, LearnedRule) and self.version is None

    def at(self, version: int | None) -> "Setting":
        """The setting with that version of its head, if it leaves the version open."""
        return self._replace(config=replace(self.config, version=version)) if self.floats else self
