"""Register a drafter that was trained elsewhere."""

from dataclasses import asdict, dataclass

from draftloop.config import Config
from draftloop.registry.checkpoint import load_drafter, save_drafter, target_facts
from draftloop.registry.portable import import_drafter
from draftloop.registry.resolve import open_target
from draftloop.registry.runs import open_run
from draftloop.storage.home import make_home
from draftloop.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Imported:
    target: str
    route: str
    version: int
    kind: str
    champion: bool
    notes: list[str]


def register_imported(config: Config, name: str, taps: tuple[int, ...] | None = None) -> Imported:
    """Register a drafter. It is unmeasured, so it is promoted only if no champion exists."""
    target, route = open_target(config)
    drafter, notes = import_drafter(name, target, taps)
    options = {
        f"training.options.{k}": v
        for k, v in asdict(drafter.config).items()
        if k not in ("shape", "rope")
    }
    facts = {"kind": drafter.kind, "data": name, **target_facts(target.source)}
    with scratch_folder(make_home(config.home)) as scratch:
        save_drafter(drafter, checkpoint := scratch / "drafter", exact=True)
        load_drafter(checkpoint, target, name)  # as a replica will
        marker = scratch / "run_id"
        with (
            open_run(route, f"import-{drafter.kind}", options, marker) as run,
            route.store.writing(),
        ):
            version = route.register(checkpoint, run.id, facts | {"decision": "imported"})
            if promoted := route.champion() is None:
                route.promote(version)
                route.record(version, "promoted", "it was imported, and the route had no champion")
    return Imported(route.target, route.route, version, drafter.kind, promoted, notes)
