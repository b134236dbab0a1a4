"""How a version's exports did on held-out answers, as its tags record it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

from draftloop.backends.slot import PLUGIN_FORMAT

FORMATS = "vllm", PLUGIN_FORMAT  # every other format holds what the first does


@dataclass(frozen=True)
class Chain:
    draft_tokens: int  # the length to use
    tokens_per_step: float  # at that length
    original_tokens_per_step: float  # as the gate scored the version, on the same answers


def chain_facts(chains: Mapping[str, Chain]) -> dict[str, object]:
    """The tags for a version's chains, which are given by format."""
    return {
        f"chain.{name}.{key}": value
        for name, chain in chains.items()
        for key, value in asdict(chain).items()
    }


def recorded_chains(facts: Mapping[str, str]) -> dict[str, Chain]:
    """A version's chains by format. One that was imported, or not measured, has none."""
    chains = {}
    for name in FORMATS:
        values = [facts.get(f"chain.{name}.{field.name}", "") for field in fields(Chain)]
        if all(values):
            chains[name] = Chain(int(values[0]), *map(float, values[1:]))
    return chains
