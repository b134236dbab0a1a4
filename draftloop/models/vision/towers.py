"""The vision towers that run in front of our decoder."""

from typing import NamedTuple


class Tower(NamedTuple):
    language_model: str  # the attribute that holds it, in the model of transformers
    bidirectional: bool  # in the language model, a tile's positions attend to each other


TOWERS = {  # by model_type
    "gemma3": Tower("language_model", bidirectional=True),
    "idefics3": Tower("text_model", bidirectional=False),
}
