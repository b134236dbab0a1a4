"""The sentences that describe a version in MLflow's UI."""

from collections.abc import Mapping
from typing import Any

_TRIGGERS = {
    "volume": "enough new traffic had come",
    "period": "its time had come",
    "acceptance": "the champion's tokens per step had fallen",
    "gain": "the retrain before had gained much",
    "weights": "the target's weights had changed",
    "forget": "the champion had learned from text that was forgotten",
    "command": "an operator asked for it",
}


def describe(facts: Mapping[str, Any]) -> str:
    """Where a version came from, and how it scored. `facts` are its tags, with no user's text."""
    if rule := facts.get("rule"):
        return f"A head for the rule {rule}, from {facts['labels']} model-labelled drafts."
    said = f"A drafter of kind {facts['kind']}" if facts.get("kind") else "A drafter"
    if "data_until" in facts:
        parent = facts.get("parent")
        said += f", retrained from version {parent}" if parent else ", trained"
        if parent and facts.get("parent_route") not in (None, facts.get("route")):
            said += f" of route {facts['parent_route']}"
        said += f" on {facts.get('data') or 'captured requests'}"
        if cause := _TRIGGERS.get(facts.get("trigger", "")):
            said += f", because {cause}"
    elif "data_digest" in facts:
        said += f", distilled from the prompts in {facts['data']}"
    elif facts.get("decision") == "imported":
        return f"{said}, imported from {facts['data']}. It has not been scored."
    sentences = [said]
    if (score := facts.get("tokens_per_step")) is not None:
        # First, since MLflow's list of versions shows only a few words.
        sentences.insert(0, f"Makes {float(score):.2f} tokens per step on held-out answers")
    if decision := facts.get("decision"):
        sentences.append(f"Decision: {decision}")
    return ". ".join(sentences) + "."
