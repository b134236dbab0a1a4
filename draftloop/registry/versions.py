"""A route's versions and aliases. The registry is the only state that replicas follow."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from draftloop.config import DEFAULT_ROUTE, Locations, target_name
from draftloop.errors import UserError
from draftloop.registry import weights
from draftloop.registry.description import describe
from draftloop.registry.outage import is_outage, reason
from draftloop.registry.standing import CHAMPION, TAG, Standing, Trial
from draftloop.registry.store import Store, model_name, unless_missing
from draftloop.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

FORMAT = 1  # of a route's own tags
VERSION_FORMAT = 2  # of a version's tags, and of where its files are: see `weights`
# Without its kind, MLflow's UI would take an experiment for an application's traces.
KIND_TAG, KIND = "mlflow.experimentKind", "custom_model_development"
_HISTORY = TAG + "champions"  # oldest first, as JSON
_HISTORY_LENGTH = 100
_EVENTS = 16  # per version: a tag holds 5,000 characters
_BY_HAND = "promoted", "an operator moved the alias in MLflow"


@dataclass(frozen=True)
class Version:
    target: str
    route: str
    version: int
    kind: str | None
    aliases: list[str]
    tokens_per_step: float | None
    decision: str | None


class Event(NamedTuple):
    time: float | None  # unknown for a version with no `events`, and for a move in MLflow's UI
    version: int
    stage: str
    reason: str


class Route:
    """One registered model: the drafters of one target for one slice of traffic."""

    _holds = "Drafters"

    def __init__(self, store: Store, target: str, route: str) -> None:
        self.store = store
        self.target = target_name(target)
        self.route = route
        self.name = model_name(self.target, route)
        self._identity = {"format": FORMAT, "target": self.target, "route": route}
        self._protected = False
        self._uploads: dict[str, set[str]] = {}  # by run: where its tries have left files

    def __str__(self) -> str:
        return f"{self.target} (route {self.route})"

    def champion(self) -> int | None:
        model = self._model()
        return int(model.aliases[CHAMPION]) if model and CHAMPION in model.aliases else None

    def sibling(self, route: str) -> "Route":
        return Route(self.store, self.target, route)

    def with_fallback(self) -> list["Route"]:
        """This route, and then any whose champion serves it while it has none."""
        return [self] if self.route == DEFAULT_ROUTE else [self, self.sibling(DEFAULT_ROUTE)]

    def standing(self) -> Standing:
        return Standing.of(model) if (model := self._model()) else Standing()

    def all_facts(self) -> dict[int, dict[str, str]]:
        """Each version's tags, without their prefix."""
        return {int(entry.version): _facts(entry.tags) for entry in self._entries()}

    def facts(self, version: int) -> dict[str, str]:
        """A version's tags, without their prefix. A deleted version has none."""
        return self.all_facts().get(version, {})

    def versions(self) -> list[Version]:
        held, versions = model.aliases if (model := self._model()) else {}, []
        for number, facts in sorted(self.all_facts().items()):
            aliases = sorted(alias for alias, version in held.items() if int(version) == number)
            score = float(facts["tokens_per_step"]) if "tokens_per_step" in facts else None
            kind, decision = facts.get("kind"), facts.get("decision")
            if rollout := facts.get("rollout"):
                decision = f"{decision}; {rollout}"
            versions.append(
                Version(self.target, self.route, number, kind, aliases, score, decision)
            )
        return versions

    def register(self, folder: Path, run_id: str, facts: Mapping[str, Any]) -> int:
        """Store a run's checkpoint as a new version, with `facts` as its tags.

        A run has one version. So a call that failed, or whose reply was lost, is safe to repeat.
        """
        self.protect()
        uploads = self._uploads.setdefault(run_id, set())
        entry = self._entry_of(run_id) or self._add(folder, run_id, facts, uploads)
        for unused in uploads - {entry.source}:
            weights.Artifacts(self.store, unused).delete()
        del self._uploads[run_id]
        return int(entry.version)

    def _add(self, folder: Path, run_id: str, facts: Mapping[str, Any], uploads: set[str]) -> Any:
        client, experiment = self.store.client, self.experiment()
        # Without its logged model, a server refuses an earlier request that is still on its way.
        for earlier in client.search_logged_models([experiment], f"source_run_id = '{run_id}'"):
            uploads.add(earlier.artifact_location)
            with self.store.uninterrupted():
                client.delete_logged_model(earlier.model_id)
        model = weights.upload(self.store, experiment, run_id, folder)
        uploads.add(source := model.artifact_location)
        own = self._identity | {"format": VERSION_FORMAT, "logged_model": model.model_id}
        with self.store.writing():
            self._create()
            facts = {**own, **facts}
            return self._entry_of(run_id) or client.create_model_version(
                self.name,
                source,
                run_id,
                _tags(facts),
                None,
                describe(facts),
                model_id=model.model_id,
            )

    def experiment(self) -> str:
        """The id of the route's experiment, which is given a link to the model if it has none."""
        found = self.store.experiment(self.name)
        link = f"Training runs for {self}. [See the registered versions](#/models/{self.name})."
        tags = {KIND_TAG: KIND, "mlflow.note.content": link}
        for key in tags.keys() - found.tags.keys():
            with self.store.uninterrupted():
                self.store.client.set_experiment_tag(found.experiment_id, key, tags[key])
        return found.experiment_id

    def _create(self) -> None:
        if self._model() is None:
            tags = _tags(self._identity)
            self.store.client.create_registered_model(self.name, tags, f"{self._holds} for {self}.")

    @contextmanager
    def download(self, version: int, export: bool = False) -> Iterator[Path]:
        """A private copy of a version's checkpoint, or of the export that is stored with it."""
        entries, name = {int(x.version): x for x in self._entries()}, f"version {version} of {self}"
        if (entry := entries.get(version)) is None:
            listed = ", ".join(map(str, sorted(entries)[-10:])) or "none"
            raise UserError(f"{self} has no version {version}. It has: {listed}.")
        if (found := entry.tags.get(TAG + "format", "1")) not in ("1", str(VERSION_FORMAT)):
            raise UserError(f"The format of {name} is {found}; this release reads 1 and 2.")
        from mlflow.exceptions import MlflowException  # the client has set MLflow up by now

        with scratch_folder() as folder:
            try:
                files = weights.checkpoint(self.store, entry)
                present = [x for x in files.names() if (x == weights.EXPORT) == export]
                files.download(folder, present)
            except (MlflowException, OSError) as error:
                raise Unreachable(f"Cannot fetch {name}: {error}") from error
            if present:
                yield folder / weights.EXPORT if export else folder
            elif weights.is_in_run(entry) and weights.run_files(self.store, entry) is None:
                raise UserError(
                    f"The files of {name} were deleted with its MLflow run. "
                    "Promote another version, or train a new one."
                )
            else:
                raise Unreachable(f"Cannot fetch {name}: {entry.source} holds no files.")

    def run_file(self, version: int, name: str) -> str | None:
        """A file that format 1 kept in a version's run. None if it is not there, or no longer."""
        entry = unless_missing(self.store.client.get_model_version, self.name, str(version))
        files = entry and weights.run_files(self.store, entry)
        return files.read(name) if files else None

    def protect(self) -> None:
        """Copy the files of format 1 out of their runs, once. It never raises."""
        if self._protected:
            return
        try:
            for exposed in filter(weights.is_exposed, self._entries()):
                with self.store.writing():  # or a version that is being pruned would leave a copy
                    entry = self._entry_of(exposed.run_id)
                    if entry and weights.is_exposed(entry):
                        weights.copy_run(self.store, entry)
        except Exception as error:  # each store fails in its own way
            if is_outage(error):
                return
            log.warning("Older versions of %s still need their runs: %s", self, reason(error))
        self._protected = True

    def promote(self, version: int) -> None:
        with self.store.writing():
            self._record_move_by_hand()
            self._set_champions([*self.champions(other_than=version), version])

    def depose(self, successor: int | None) -> None:
        """Replace the champion, so that no rollback returns to it."""
        with self.store.writing():
            self._record_move_by_hand()
            deposed = self.champion()
            earlier = [v for v in self.champions(other_than=deposed) if v != successor]
            if successor in self.all_facts():
                self._set_champions([*earlier, int(successor or 0)])
            else:
                self.set_alias(CHAMPION, None)
                self.store.client.set_registered_model_tag(self.name, _HISTORY, json.dumps(earlier))

    def set_alias(self, alias: str, version: int | None) -> None:
        with self.store.writing():
            if version is not None:
                self.store.client.set_registered_model_alias(self.name, alias, str(version))
            elif alias in self._model().aliases:
                self.store.client.delete_registered_model_alias(self.name, alias)

    def set_trial(self, name: str, trial: Trial | None) -> None:
        self.set_tag(name, "" if trial is None else json.dumps(asdict(trial)))

    def tag(self, name: str) -> str | None:
        return model.tags.get(TAG + name) if (model := self._model()) else None

    def tags(self) -> dict[str, str]:
        """The registered model's own tags, without their prefix."""
        return _facts(model.tags) if (model := self._model()) else {}

    def set_tag(self, name: str, text: str) -> None:
        with self.store.writing():
            self._create()
            self.store.client.set_registered_model_tag(self.name, TAG + name, text)

    def note(self, version: int, facts: Mapping[str, Any]) -> None:
        with self.store.writing():
            for key, value in _tags(facts).items() if version in self.all_facts() else ():
                self.store.client.set_model_version_tag(self.name, str(version), key, value)

    def record(self, version: int, stage: str, reason: str, again: bool = False) -> None:
        """Add a time, a stage and a reason to the version's `events`.

        A move that was killed is made again, so the same stage is recorded twice only with `again`.
        """
        with self.store.writing():
            events = json.loads(self.facts(version).get("events", "[]"))
            if again or not events or events[-1][1] != stage:
                events.append([round(time.time(), 3), stage, reason[:240]])
                self.note(version, {"events": json.dumps(events[-_EVENTS:])})

    def events(self) -> list[Event]:
        """The moves of all the route's versions, newest first."""
        by_hand = self._moved_by_hand()
        return ([Event(None, by_hand, *_BY_HAND)] if by_hand else []) + self._recorded_events()

    def _recorded_events(self) -> list[Event]:
        events = []
        for version, facts in self.all_facts().items():
            stage, _, why = facts.get("rollout", "").partition(": ")
            told = json.loads(facts.get("events", "[]")) or ([(None, stage, why)] if stage else [])
            events += [Event(when, version, *rest) for when, *rest in told]
        return sorted(events, key=lambda event: (event.time or 0, event.version))[::-1]

    def _moved_by_hand(self) -> int | None:
        """The champion, if its alias was set in MLflow itself and no event says so yet."""
        model = self._model()
        champion = int(model.aliases[CHAMPION]) if model and CHAMPION in model.aliases else None
        if champion is None or json.loads(model.tags.get(_HISTORY, "[]"))[-1:] == [champion]:
            return None
        moves = [x[1:3] for x in self._recorded_events() if x.stage in ("promoted", "rolled back")]
        return None if moves[:1] == [(champion, "promoted")] else champion

    def _record_move_by_hand(self) -> None:
        """Call this before the champion changes, which would leave no sign of such a move."""
        if version := self._moved_by_hand():
            self.record(version, *_BY_HAND, again=True)

    def delete(self, version: int) -> None:
        """Delete a version and its weights. Its run stays, with its curves and numbers."""
        with self.store.writing():
            entry = self.store.client.get_model_version(self.name, str(version))
            self.store.client.delete_model_version(self.name, str(version))
            weights.free(self.store, entry)

    def previous_champion(self) -> int:
        earlier = self.champions(other_than=self.champion())
        if not earlier:
            raise UserError(f"{self} has no earlier champion to go back to.")
        return earlier[-1]

    def rollback(self) -> int:
        """Return to the previous champion. Doing it again goes further back."""
        with self.store.writing():
            previous = self.previous_champion()
            self._record_move_by_hand()
            self._set_champions(self.champions(other_than=self.champion()))
            return previous

    def champions(self, other_than: int | None = None) -> list[int]:
        """The versions that have been champion and still exist, oldest first."""
        model = self._model()
        history = json.loads(model.tags.get(_HISTORY, "[]")) if model else []
        history.append(self.champion())  # the alias may have been moved in MLflow's UI
        present = self.all_facts().keys() - {other_than}
        newest_first = dict.fromkeys(number for number in reversed(history) if number in present)
        return list(newest_first)[::-1]

    def _set_champions(self, history: list[int]) -> None:
        client = self.store.client
        client.set_registered_model_alias(self.name, CHAMPION, str(history[-1]))
        client.set_registered_model_tag(self.name, _HISTORY, json.dumps(history[-_HISTORY_LENGTH:]))

    def _model(self) -> Any:
        if not self.store.exists:
            return None
        model = unless_missing(self.store.client.get_registered_model, self.name)
        return model and _readable(model)

    def _entries(self) -> list[Any]:
        if self._model() is None:
            return []
        return list(_all_pages(self.store.client.search_model_versions, f"name='{self.name}'"))

    def _entry_of(self, run_id: str) -> Any:
        query = f"name='{self.name}' AND run_id='{run_id}'"
        return next(iter(self.store.client.search_model_versions(query)), None)


def _readable(model: Any) -> Any:
    if (found := model.tags.get(TAG + "format")) != str(FORMAT):
        raise UserError(f"{model.name}: registry format {found}; this release reads {FORMAT}.")
    return model


class Unreachable(UserError):
    """A version's files could not be fetched. Unlike a refusal, this may be temporary."""


def find_routes(store: Store, target: str | None = None, route: str | None = None) -> list[Route]:
    if not store.exists:
        return []
    routes = [
        Route(store, model.tags[TAG + "target"], model.tags[TAG + "route"])
        for model in _all_pages(store.client.search_registered_models, None)
        if TAG + "target" in model.tags
    ]
    target = target and target_name(target)
    return [
        found for found in routes if target in (None, found.target) and route in (None, found.route)
    ]


def only_route(locations: Locations, target: str | None, route: str) -> Route:
    routes = find_routes(Store(locations), target, route)
    if not routes:
        whose = f" for {target}" if target else ""
        where = "registry.uri" if locations.registry.uri else locations.home
        raise UserError(f"No drafter is registered{whose} on route {route} in {where}.")
    if len(routes) > 1:
        targets = ", ".join(found.target for found in routes)
        raise UserError(f"Several targets have drafters ({targets}). Pass --target.")
    return routes[0]


def standings(store: Store, target: str) -> dict[str, Standing]:
    """The standing of each of a target's routes, in one call to the registry."""
    if not store.exists:
        return {}
    query = f"name LIKE '{model_name(target, '')}%'"
    return {
        model.tags[TAG + "route"]: Standing.of(_readable(model))
        for model in _all_pages(store.client.search_registered_models, query)
        if model.name == model_name(target, model.tags.get(TAG + "route", ""))
    }


def _tags(facts: Mapping[str, Any]) -> dict[str, str]:
    return {TAG + key: str(value) for key, value in facts.items() if value is not None}


def _facts(tags: Mapping[str, str]) -> dict[str, str]:
    """Our own tags. An operator may add others, such as `stage`."""
    return {key.removeprefix(TAG): value for key, value in tags.items() if key.startswith(TAG)}


def _all_pages(search: Any, query: str | None) -> Iterator[Any]:
    page = search(filter_string=query)
    yield from page
    while page.token:
        page = search(filter_string=query, page_token=page.token)
        yield from page
