"""Starters, and versions that fit them, for tests with fake servers."""

from dataclasses import replace

from draftloop.backends.upstream import connect
from draftloop.config import BackendConfig, TrainingConfig
from draftloop.engine.options import Sampling
from draftloop.pipelines.runtime import runtime_of
from draftloop.pipelines.starter import export_starter
from draftloop.registry.checkpoint import save_drafter
from draftloop.rollout.server import Label
from draftloop.train.trainer import Trainer
from tests.stores import register

VOCABULARY = 128


class ByVersion(dict):
    """For `FakeUpstream.accepts`: the drafts kept per step, by version. None is no version."""

    def get(self, label, default=None):
        return super().get(version_in(label), default)


def version_in(label):
    parsed = Label.parse(label and label.removeprefix("draftloop:"))
    return parsed and parsed.version


def write_starter(config, folder, kind="eagle3", format_name="vllm", **options):
    recipe = TrainingConfig(kind=kind, options={"vocab_size": VOCABULARY} | options)
    export_starter(replace(config, training=recipe), folder, format_name)
    return folder


def with_upstreams(config, *servers, **backend):
    urls = [server.url for server in servers]
    return replace(config, backend=BackendConfig(upstreams=urls, **backend))


def trained_for(runtime, samples, start=None, **recipe):
    recipe = runtime.recipe(TrainingConfig(**{"learning_rate": 2e-2, "epochs": 1} | recipe))
    trainer = Trainer(runtime.target, samples, recipe, start, vocabulary=runtime.vocabulary)
    list(trainer.run())
    return trainer.drafter


def add_version(route, target, samples, folder, **facts):
    """Register a barely trained version that fits the route's recorded slot."""
    runtime = runtime_of(route, target)
    save_drafter(trained_for(runtime, samples[:2], optimizer="adamw"), folder)
    return register(route, folder, **runtime.add_export(folder) | facts)


def ask(server, prompts, tokens=24):
    with connect(server.url) as client:
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        return [client.complete(prompt, sampling) for prompt in prompts]
