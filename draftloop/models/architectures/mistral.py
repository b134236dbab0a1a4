from draftloop.models.architectures.base import Architecture


class Mistral(Architecture):
    """Standard layers, each with the config's sliding window."""
