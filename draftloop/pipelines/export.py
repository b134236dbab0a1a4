"""`export`: writes a drafter with the chain that suits it, and says what the format costs."""

from dataclasses import replace
from pathlib import Path

from draftloop.backends.slot import PLUGIN_FORMAT
from draftloop.config import Config
from draftloop.registry.chains import FORMATS, Chain, recorded_chains
from draftloop.registry.portable import Exported, export_drafter
from draftloop.registry.portable.layout import Format
from draftloop.registry.resolve import find_drafter, open_target
from draftloop.registry.slots import recorded_slot
from draftloop.registry.standing import CHAMPION

_UNSCORED = "No held-out score of this export is on record, so its chain has the trained length."


def export_named(config: Config, name: str, folder: Path, format_name: Format) -> Exported:
    """`name` is anything that `find_drafter` takes."""
    target, route = open_target(config)
    if name == CHAMPION:
        route = next((owner for owner in route.with_fallback() if owner.champion()), route)
    drafter = find_drafter(name, target, route)
    version = None if {"+", "@"} & set(name) else drafter.version
    chains = recorded_chains(route.facts(version)) if version else {}
    chain = chains.get(format_name if format_name in FORMATS else FORMATS[0])
    exported = export_drafter(drafter, folder, format_name, chain.draft_tokens if chain else None)
    if chain is None:
        return replace(exported, notes=[*exported.notes, _UNSCORED])
    notes = [*exported.notes, _scores(chain, chains.get(PLUGIN_FORMAT))]
    if (slot := recorded_slot(route)) and slot.draft_tokens != chain.draft_tokens:
        notes.append(
            f"The route's servers draft {slot.draft_tokens} tokens, and all must draft alike. "
            "Restart them all, or keep that length in the command."
        )
    return replace(
        exported,
        notes=notes,
        tokens_per_step=chain.tokens_per_step,
        original_tokens_per_step=chain.original_tokens_per_step,
    )


def _scores(chain: Chain, copying: Chain | None) -> str:
    said = (
        f"On held-out answers this export makes {chain.tokens_per_step:.2f} tokens per step, and "
        f"the original {chain.original_tokens_per_step:.2f}. That is with num_speculative_tokens "
        f"at {chain.draft_tokens}, which suits its acceptance by position."
    )
    if copying and copying is not chain:
        said += f" With --format {PLUGIN_FORMAT} it makes {copying.tokens_per_step:.2f}."
    return said
