"""A route's versions and aliases. The registry is the only state that replicas follow."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftloop.errors import UserError
from draftloop.registry.store import Store, model_name, target_name

FORMAT = 1
CHAMPION = "champion"
_TAG = "draftloop."
_HISTORY = _TAG + "champions"  # oldest first, as JSON
_HISTORY_LENGTH = 100
_ARTIFACT = "drafter"


@dataclass(frozen=True)
class Version:
    target: str
    route: str
    version: int
    kind: str | None
    aliases: list[str]
    tokens_per_step: float | None
    decision: str | None


class Route:
    """One registered model: the drafters of one target for one slice of traffic."""

    def __init__(self, store: Store, target: str, route: str) -> None:
        self.store = store
        self.target = target_name(target)
        self.route = route
        self.name = model_name(self.target, route)

    def __str__(self) -> str:
        return f"{self.target} (route {self.route})"

    def champion(self) -> int | None:
        model = self._model()
        return int(model.aliases[CHAMPION]) if model and CHAMPION in model.aliases else None

    def versions(self) -> list[Version]:
        model = self._model()
        if model is None:
            return []
        versions = []
        for entry in _all_pages(self.store.client.search_model_versions, f"name='{self.name}'"):
            number, score = int(entry.version), entry.tags.get(_TAG + "tokens_per_step")
            aliases = sorted(alias for alias, held in model.aliases.items() if int(held) == number)
            kind, decision = entry.tags.get(_TAG + "kind"), entry.tags.get(_TAG + "decision")
            score = None if score is None else float(score)
            versions.append(
                Version(self.target, self.route, number, kind, aliases, score, decision)
            )
        return sorted(versions, key=lambda version: version.version)

    def register(self, folder: Path, run_id: str, facts: Mapping[str, Any]) -> int:
        """Store a checkpoint under a run, as a new version with `facts` as its tags."""
        client = self.store.client
        client.log_artifacts(run_id, str(folder), _ARTIFACT)
        source = f"{client.get_run(run_id).info.artifact_uri}/{_ARTIFACT}"
        identity = {"format": FORMAT, "target": self.target, "route": self.route}
        with self.store.writing():
            if self._model() is None:
                client.create_registered_model(self.name, _tags(identity), f"Drafters for {self}.")
            tags = _tags({**identity, **facts})
            return int(client.create_model_version(self.name, source, run_id, tags).version)

    @contextmanager
    def download(self, version: int) -> Iterator[Path]:
        """A private copy of a version's checkpoint."""
        known = [entry.version for entry in self.versions()]
        if version not in known:
            listed = ", ".join(map(str, known[-10:])) or "none"
            raise UserError(f"{self} has no version {version}. It has: {listed}.")
        source = self.store.client.get_model_version(self.name, str(version)).source
        from mlflow.artifacts import download_artifacts  # the client has set MLflow up by now
        from mlflow.exceptions import MlflowException

        with tempfile.TemporaryDirectory() as scratch:
            try:
                folder = download_artifacts(source, dst_path=scratch, tracking_uri=self.store.uri)
            except (MlflowException, OSError) as error:
                raise Unreachable(f"Cannot fetch version {version} of {self}: {error}") from error
            yield Path(folder)

    def promote(self, version: int) -> None:
        with self.store.writing():
            self._crown([*self._earlier_champions(version), version])

    def previous_champion(self) -> int:
        earlier = self._earlier_champions(self.champion())
        if not earlier:
            raise UserError(f"{self} has no earlier champion to go back to.")
        return earlier[-1]

    def rollback(self) -> int:
        """Return to the previous champion. Doing it again goes further back."""
        with self.store.writing():
            previous = self.previous_champion()
            self._crown(self._earlier_champions(self.champion()))
            return previous

    def _earlier_champions(self, other_than: int | None) -> list[int]:
        model = self._model()
        history = json.loads(model.tags.get(_HISTORY, "[]")) if model else []
        history.append(self.champion())  # the alias may have been moved in MLflow's UI
        present = {entry.version for entry in self.versions()} - {other_than}
        newest_first = dict.fromkeys(number for number in reversed(history) if number in present)
        return list(newest_first)[::-1]

    def _crown(self, history: list[int]) -> None:
        client = self.store.client
        client.set_registered_model_alias(self.name, CHAMPION, str(history[-1]))
        client.set_registered_model_tag(self.name, _HISTORY, json.dumps(history[-_HISTORY_LENGTH:]))

    def _model(self) -> Any:
        if not self.store.exists:
            return None
        try:
            model = self.store.client.get_registered_model(self.name)
        except Exception as error:
            if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        if (found := model.tags.get(_TAG + "format")) != str(FORMAT):
            raise UserError(f"{self.name}: registry format {found}; this release reads {FORMAT}.")
        return model


class Unreachable(UserError):
    """A version's files could not be fetched. Unlike a refusal, this may pass."""


def find_routes(store: Store, target: str | None = None, route: str | None = None) -> list[Route]:
    if not store.exists:
        return []
    routes = [
        Route(store, model.tags[_TAG + "target"], model.tags[_TAG + "route"])
        for model in _all_pages(store.client.search_registered_models, None)
        if _TAG + "target" in model.tags
    ]
    target = target and target_name(target)
    return [
        found for found in routes if target in (None, found.target) and route in (None, found.route)
    ]


def _tags(facts: Mapping[str, Any]) -> dict[str, str]:
    return {_TAG + key: str(value) for key, value in facts.items() if value is not None}


def _all_pages(search: Any, query: str | None) -> Iterator[Any]:
    page = search(filter_string=query)
    yield from page
    while page.token:
        page = search(filter_string=query, page_token=page.token)
        yield from page
