"""Keep a replica's relaxed rules equal to those that have passed the quality gate."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from draftloop.config import Config
from draftloop.drafters.base import Drafter
from draftloop.engine.options import Sampling
from draftloop.engine.relaxed.base import RelaxedRule
from draftloop.models.target import Target
from draftloop.registry.gated import gated_rules
from draftloop.registry.versions import Route

log = logging.getLogger(__name__)


class RuleWatcher:
    """A request's rule is looked up by its drafter, so a swap can never outrun the gate.

    A route whose rule has not passed answers exactly, and says why. It does not keep a replica from
    starting, or a promotion would leave none to replace those that are lost.
    """

    def __init__(
        self,
        config: Config,
        target: Target,
        route: Route,
        champion: Callable[[str], Drafter | None],
    ) -> None:
        self._rules, self._champion = gated_rules(config, target, route), champion
        self._errors: dict[str, str | None] = {}
        self._closed, self._polling = threading.Event(), threading.Lock()
        self.poll()

    def pick(self, route: str, drafter: Drafter | None, sampling: Sampling) -> RelaxedRule | None:
        return gated.pick(drafter, sampling) if (gated := self._rules.get(route)) else None

    def start(self, seconds: float) -> None:
        def run() -> None:
            while not self._closed.wait(seconds):
                self.poll()

        if self._rules:
            threading.Thread(target=run, name="rules", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def poll(self) -> None:
        with self._polling:
            for route, gated in self._rules.items():
                try:
                    gated.poll()
                    error = gated.refusal(self._champion(route))
                except Exception as fault:  # what has passed goes on serving
                    error = f"The quality gates of route {route} could not be read: {fault}"
                if error and error != self._errors.get(route):
                    log.warning("Without a passed gate, answers are exact. %s", error)
                self._errors[route] = error

    def status(self, route: str | None) -> dict[str, Any]:
        """The rules in use, for `/drafters`. With `route`, it reveals no other route."""
        found = {}
        for name in self._rules.keys() if route is None else self._rules.keys() & {route}:
            rules, error = self._rules[name].serving(self._champion(name)), self._errors[name]
            found[name] = {
                "serving": [{"rule": str(rule), "temperature": at} for at, rule in rules.items()],
                "error": error and ("The log has the cause." if route else error),
            }
        return found
