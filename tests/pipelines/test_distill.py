"""The real command, on real Ray Data, Ray Train and MLflow."""

import json
import signal

import pytest

from draftloop.data.traces import read_traces, split_key
from draftloop.engine.options import Sampling
from draftloop.registry.resolve import resolve_drafter
from tests import tiny
from tests.processes import DRAFTLOOP, started

pytestmark = pytest.mark.ray


def command(config, prompts, *sets):
    flags = "--target", config.target, "--home", config.home, "--prompts", prompts
    settings = [part for setting in sets for part in ("--set", setting)]
    return "distill", *flags, "--max-tokens", 32, *settings


def stamps(home, pattern):
    return {path: path.stat().st_mtime_ns for path in home.glob(pattern)}


def test_a_stopped_run_resumes_and_reports_what_the_engine_then_gets(
    config, route, target, tmp_path
):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 640)
    sets = "training.epochs=2", "training.checkpoint_seconds=0.5", "training.batch_size=4"
    arguments, home = command(config, prompts, *sets), config.home

    with started(*DRAFTLOOP, *arguments) as generating:
        generating.wait_for(lambda: stamps(home, "traces/*/*.parquet"))
        assert generating.addresses() == {"127.0.0.1"}
        generating.process.terminate()
        generating.finish(128 + signal.SIGTERM)
    early_traces = stamps(home, "traces/*/*.parquet")
    assert len(early_traces) < 10
    for path in stamps(home, "lessons/*/*.safetensors"):
        path.write_bytes(b"samples are only a cache")

    with started(*DRAFTLOOP, *arguments) as training:
        training.wait_for(lambda: "Training" in training.stderr)
        first = training.wait_for(lambda: set(home.glob("work/*/*/train/checkpoint_2*")))
        training.wait_for(lambda: not any(path.exists() for path in first))  # a second one is in
        assert training.addresses() == {"127.0.0.1"}
        training.press_ctrl_c()
        training.finish(128 + signal.SIGINT)
    assert route.versions() == []

    with started(*DRAFTLOOP, *arguments, "--json") as finishing:
        result = json.loads(finishing.finish())
        assert "Training: 1/" not in finishing.stderr
    assert early_traces.items() <= stamps(home, "traces/*/*.parquet").items()
    assert (result["version"], result["champion"], route.champion()) == (1, True, 1)

    traces = [trace for path in home.glob("traces/*/*.parquet") for trace in read_traces(path)]
    asked = [trace.text[: trace.prompt_length] for trace in traces]
    assert sorted(asked) == sorted(tiny.encode(target, text) for text in tiny.sentences(640))

    held_out = [prompt for prompt in asked if split_key(prompt) <= config.distill.held_out]
    drafter = resolve_drafter("champion", target, route)
    served = tiny.run(
        target,
        held_out,
        Sampling(max_tokens=32),
        drafter,
        budget=min(7, target.kernels.cheap_rows - 1),
    )
    runs = [run for request in served for run in request.accepted]
    assert result["tokens_per_step"] == sum(len(r.answer) - 1 for r in served) / len(runs) > 1.5
    assert result["acceptance_by_position"][1] == sum(run >= 2 for run in runs) / len(runs)

    mlflow = route.store.client
    [run] = mlflow.search_runs([mlflow.get_experiment_by_name(route.name).experiment_id])
    assert (run.info.run_id, run.info.status) == (result["run_id"], "FINISHED")
    assert run.data.metrics["tokens_per_step"] == result["tokens_per_step"]
    assert run.data.params["target.fingerprint"] == target.source.fingerprint
    assert (run.data.params["distill.prompts"], run.data.params["data.prompts"]) == (
        str(prompts),
        "640",
    )
    losses = sorted(
        mlflow.get_metric_history(run.info.run_id, "loss"), key=lambda point: point.step
    )
    assert losses[-1].value < losses[0].value
    by_position = mlflow.get_metric_history(run.info.run_id, "acceptance_by_position")
    assert len(by_position) == len(result["acceptance_by_position"])
