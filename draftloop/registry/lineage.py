"""Which traces a version has learned from, through its ancestors too."""

import json
import tempfile
from pathlib import Path

from draftloop.registry.versions import Route

FORMAT = 1
_ARTIFACT = "sources.json"


def write_sources(route: Route, run_id: str, ids: set[str]) -> None:
    """The ids are random, and say nothing of a trace's text."""
    text = json.dumps({"draftloop_format": FORMAT, "traces": sorted(ids)})
    route.store.client.log_text(run_id, text, _ARTIFACT)


def read_sources(route: Route, version: int) -> set[str]:
    if "data_until" not in route.facts(version):  # it was distilled from a file
        return set()
    client = route.store.client
    run_id = str(client.get_model_version(route.name, str(version)).run_id)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(client.download_artifacts(run_id, _ARTIFACT, folder)).read_text()
    return set(json.loads(text)["traces"])
