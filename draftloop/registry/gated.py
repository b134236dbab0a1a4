"""Load a route's relaxed rule, for the drafters and temperatures whose gates it has passed."""

import re
import shlex
from contextlib import suppress

from draftloop.config import ROUTE_PATTERN, Config, default_home
from draftloop.drafters.base import Drafter
from draftloop.engine.options import Sampling
from draftloop.engine.relaxed.base import RelaxedRule, check_drafter
from draftloop.engine.relaxed.learned import LearnedRule
from draftloop.engine.relaxed.settings import Setting
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.registry.heads import HeadVersions
from draftloop.registry.resolve import find_drafter
from draftloop.registry.standing import CHAMPION
from draftloop.registry.verdicts import Verdict, drafter_key, target_key, verdicts
from draftloop.registry.versions import Route, Unreachable


def load_rule(setting: Setting, target: Target, route: Route) -> RelaxedRule:
    """Build a rule, whether or not it has passed. An open version means the newest head."""
    if not issubclass(kind := setting.kind, LearnedRule):
        return kind(target, setting.config)
    heads = HeadVersions(route, kind.name)
    if (version := setting.version or heads.newest()) is None:
        raise UserError(
            f"{route} has no {kind.name}. Distill one with: draftloop judge --rule {kind.name} "
            f"--target {shlex.quote(route.target)} --route {route.route} --prompts FILE"
        )
    return kind(target, setting.at(version).config, heads.load(version, target.source))


class GatedRule:
    """One route's setting of `engine.acceptance`. One thread may poll while others pick."""

    def __init__(self, config: Config, target: Target, route: Route) -> None:
        self._config, self._target, self._route = config, target, route
        self.text = config.relaxed_routes[route.route]
        try:
            self._setting = Setting.parse(self.text)
        except UserError as error:
            raise UserError(f"engine.acceptance: {error}") from None
        self._passed: dict[str, dict[float, RelaxedRule]] = {}  # by drafter and temperature
        self._loaded: dict[tuple[Setting, str | None], RelaxedRule | str] = {}  # or its refusal
        self._faults: dict[str, str] = {}  # by drafter: why a rule that passed is not loaded

    def pick(self, drafter: Drafter | None, sampling: Sampling) -> RelaxedRule | None:
        """The rule for a request, or None if no gate has measured one like it."""
        temperature = 0.0 if sampling.greedy else sampling.temperature
        return None if sampling.adjusts else self.serving(drafter).get(temperature)

    def serving(self, drafter: Drafter | None) -> dict[float, RelaxedRule]:
        return {} if drafter is None else self._passed.get(drafter_key(drafter), {})

    def poll(self) -> None:
        """Read the verdicts again. Of the heads that have passed, the newest serves."""
        passed: dict[str, dict[float, RelaxedRule]] = {}
        faults = {}
        for setting, verdict in self._passes():
            if verdict.temperature in passed.get(verdict.drafter, ()):
                continue
            rule = self._load(setting, verdict.digest)
            if isinstance(rule, str):
                faults[verdict.drafter] = rule
            else:
                passed.setdefault(verdict.drafter, {})[verdict.temperature] = rule
        self._passed, self._faults = passed, faults

    def refusal(self, drafter: Drafter | None) -> str | None:
        """Why the rule does not serve with this drafter, and what to do. None if it does."""
        where = f"engine.acceptance, route {self._route.route}"
        try:
            drafter = check_drafter(drafter)
        except UserError as error:
            return f"{where}: {error}"
        if self.serving(drafter):
            return None
        named = drafter.kind + (f" (version {drafter.version})" if drafter.version else "")
        fault = self._faults.get(drafter_key(drafter))
        cause = f"cannot serve. {fault}" if fault else "has passed no quality gate."
        config, name = self._config, self._config.drafter
        if drafter.version and name != CHAMPION and self._route.route != config.route:
            cause += (
                f" {name} is a version of route {config.route}, which this route's gate cannot "
                "name, so serve with --drafter champion."
            )
            name = CHAMPION
        command = self._command(name)
        return f"{where}: with this target and {named}, {self.text} {cause} Run: {command}"

    def _command(self, drafter: str) -> str:
        config, engine = self._config, self._config.engine
        flags = {
            "--target": config.target,
            "--revision": config.revision,
            "--dtype": None if engine.dtype == "auto" else engine.dtype,
            "--quantization": engine.quantization,
            "--home": None if config.home == default_home() else config.home,
            "--route": self._route.route,
            "--drafter": drafter,
            "--acceptance": self.text,
            "--prompts": "FILE",
            "--most-loss": "0.02",
        }
        words = (word for pair in flags.items() if pair[1] for word in pair)
        return shlex.join(["draftloop", "bench", *map(str, words)])

    def _passes(self) -> list[tuple[Setting, Verdict]]:
        """The passes of this setting on this target that still stand, by descending version."""
        target, latest = target_key(self._target.source, self._config.engine), {}
        for verdict in verdicts(self._route):
            with suppress(UserError):  # a rule or an option of a later release
                found = Setting.parse(verdict.rule)
                if verdict.target == target and found == self._setting.at(found.version):
                    latest[found, verdict.drafter, verdict.temperature] = verdict
        passes = [(key[0], verdict) for key, verdict in latest.items() if verdict.passed]
        return sorted(passes, key=lambda pair: -(pair[0].version or 0))

    def _load(self, setting: Setting, digest: str | None) -> RelaxedRule | str:
        if (key := (setting, digest)) not in self._loaded:
            try:
                rule = load_rule(setting, self._target, self._route)
                self._loaded[key] = rule if rule.digest == digest else "Its weights have changed."
            except Unreachable as fault:  # the next poll tries again
                return str(fault)
            except UserError as refusal:
                self._loaded[key] = str(refusal)
        return self._loaded[key]


def gated_rules(config: Config, target: Target, route: Route) -> dict[str, GatedRule]:
    """The rule of each route that has one, not yet polled."""
    for name in config.relaxed_routes:
        if not re.fullmatch(ROUTE_PATTERN, name):
            raise UserError(f"engine.acceptance: '{name}' is not the name of a route.")
    return {name: GatedRule(config, target, route.sibling(name)) for name in config.relaxed_routes}


def passed_rule(
    config: Config, target: Target, route: Route, drafter: Drafter | None
) -> GatedRule | None:
    """The route's rule, if it has one. One that has not passed with this drafter is refused."""
    if gated := gated_rules(config, target, route).get(route.route):
        gated.poll()
        if refusal := gated.refusal(drafter):
            raise UserError(refusal)
    return gated


def check_gates(config: Config, target: Target, route: Route) -> None:
    """Refuse to start a server unless each route's rule has passed with its own drafter."""
    for name in gated_rules(config, target, route):
        own = route.sibling(name)
        owner = own if config.drafter == CHAMPION else route
        drafter = None if config.drafter == "none" else find_drafter(config.drafter, target, owner)
        passed_rule(config, target, own, drafter)
