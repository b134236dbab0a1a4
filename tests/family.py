"""Every kind, and the options that change how one works, trained once for the tiny target."""

from draftloop.config import TrainingConfig
from draftloop.data.recorder import reread
from draftloop.drafters.kinds import KINDS, kind_named
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.train.trainer import Trainer, first_taps
from tests import tiny

VARIANTS = {
    name: {} for name in (*KINDS, "medusa+suffix", "recycle+lookahead", "hydra+kangaroo")
} | {
    "eagle3:warm": {"warm_start": True},
    "eagle3:deep": {"layers": 2, "feature_noise": 0.1, "feature_loss": 0.5, "copy": False}
    | {"window": 9},
    "ppd:prompts": {"transfer_layers": 0, "tokens": 3},
    "sparse": {"best_pages": 1, "recent_pages": 1},
    "medusa:amphista": {"adapter": True, "attention_layers": 1},
    "medusa:ngram": {"ngram": 4},
    "hydra:chimera": {"short_range": 3, "copy": False},
    "kangaroo:exits": {"deeper_exits": [3, 6]},
    "kangaroo:fixed": {"deeper_exits": [3], "fixed_exit": 3},
    "gumiho": {"serial": 1},  # so that three depths reach a second parallel head
    "dflash:dspark": {"layers": 2, "correction_rank": 16, "confidence": True, "from_anchor": True},
    "dflash:published": {"path_width": 0},
    "dflash:slot": {"correction_rank": 16, "correction": "slot"},
    "dflash:causal": {"causal": True, "path_width": 0},
    "dflash:refined": {"passes": 2, "glancing": 0.5, "block_size": 4, "copy": False},
    "lm:parallel": {"parallel": 3},
    "lm:existing": {"model": "small"},
    "mtp": {"pace": 1},
    "mtp:experts": {"pace": 1, "vocab_size": 256, "vocab_coverage": 0.8},
}
TRAINED = [name for name in VARIANTS if kind_named(name.partition(":")[0]).trainable]


class Family:
    def __init__(self, target, samples, folder):
        self.target, self._samples, self._folder = target, {}, folder
        self.texts = [(sample.text, sample.prompt_length) for sample in samples]
        sizes = {"hidden_size": 64, "num_hidden_layers": 1, "tie_word_embeddings": True}
        self.small = tiny.write_target(folder / "small", seed=2, **sizes)

    def samples(self, taps):
        if taps not in self._samples:
            engine = Engine(self.target, EngineConfig())
            self._samples[taps] = list(reread(engine, self.texts, taps))
        return self._samples[taps]

    def recipe(self, name, **settings):
        options = {k: str(self.small) if v == "small" else v for k, v in VARIANTS[name].items()}
        rate = 0.2 if "model" in options else 0.02
        settings = {"steps": 40, "learning_rate": rate} | settings
        return TrainingConfig(kind=name.partition(":")[0], options=options, **settings)

    def checkpoint(self, name):
        """It has not seen the first eight samples."""
        if not (folder := self._folder / name).exists():
            samples = self.samples(first_taps(self.recipe(name), self.target))
            trainer = Trainer(self.target, samples[8:], self.recipe(name))
            list(trainer.run())
            save_drafter(trainer.drafter, folder)
        return folder

    def load(self, name):
        if name in TRAINED:
            return load_drafter(self.checkpoint(name), self.target)
        kind = kind_named(name.partition(":")[0])
        return kind(self.target, kind.Config(**VARIANTS[name]))

    def packed(self, name):
        drafter = self.load(name)
        drafter.pack(self.target.kernels)
        return drafter
