"""Jobs and the endpoint on two Ray nodes that share no folder, with S3 and MLflow on PostgreSQL."""

import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import pytest
import yaml

from draftloop import storage
from draftloop.data.recorder import reread
from draftloop.data.samples import split
from draftloop.data.traces import read_traces
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.pipelines.distill import _corpus
from draftloop.pipelines.suppliers import Suppliers
from draftloop.registry.resolve import open_target
from draftloop.train.trainer import Trainer, first_taps
from tests import live, tiny
from tests.cluster import manifests
from tests.cluster.servers import DASHBOARD, GCS, KEYS, TOKEN
from tests.processes import DRAFTLOOP, ROOT, call, client, started, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]
CLUSTER = "configs/cluster.yaml"
# Two workers of 1.1 CPUs cannot share a node.
STAGES = {
    "stages.generate": {"workers": 2, "cpus": 1.1, "gpus": 0},
    "stages.train": {"workers": 2, "cpus": 1.1, "gpus": 0},
    "stages.taps": {"workers": 1, "cpus": 0.5, "gpus": 0},
    "stages.evaluate": {"cpus": 0.5, "gpus": 0},
    "stages.retrain": {"cpus": 0.5, "gpus": 0},
    "stages.serve": {"cpus": 1.1, "gpus": 0},
    "training.batch_size": 4,
}


@contextmanager
def submitted(*entrypoint):
    flags = "--address", DASHBOARD, "--working-dir", ".", "--runtime-env", "jobs/runtime_env.yaml"
    with started("ray", "job", "submit", *flags, "--", *entrypoint, env=TOKEN) as job:
        yield job


def result_of(job, status=0):
    printed = job.finish(status)
    assert KEYS["AWS_SECRET_ACCESS_KEY"] not in printed
    lines = [line for line in printed.splitlines() if line.startswith(('{"', '[{"'))]
    return printed if status else json.loads(lines[-1])


def run(script, file, *flags, status=0):
    with submitted("python", script, "--config", CLUSTER, "--config", file, *flags) as job:
        return result_of(job, status)


def upload(bucket, folder, count):
    bucket.put(str(tiny.write_prompts(folder / "prompts", count)), f"draftloop/{count}.jsonl")
    return f"s3://draftloop/{count}.jsonl"


def deploy(document, file, folder, **runtime):
    document = document | {"proxy_location": "HeadOnly"}  # both nodes would want the one port
    [app] = document["applications"]
    app = app | {"args": {"config": [*app["args"]["config"], str(file)]}, "runtime_env": runtime}
    (folder / "serve.yaml").write_text(yaml.safe_dump(document | {"applications": [app]}))
    with started(
        "serve", "deploy", "--address", DASHBOARD, folder / "serve.yaml", env=TOKEN
    ) as cli:
        cli.finish()


def replicas():
    status, body = call(8000, "/drafters")
    return {x["replica"]: x["version"] for x in body["replicas"]} if status == 200 else {}


@pytest.fixture
def undeployed():
    yield
    with started("serve", "shutdown", "--yes", "--address", DASHBOARD, env=TOKEN) as cli:
        cli.process.wait(120)


def test_jobs_distill_and_retrain_what_replicas_on_both_nodes_serve(
    nodes, shared, bucket, tmp_path, undeployed
):
    # Wide, so that as with a real target a pass costs much more than drafting for it.
    wide = tiny.write_target(tmp_path / "wide", intermediate_size=16384)
    settings = live.QUICK | STAGES | {"target": str(wide), "serve.replicas": 2}
    settings |= {"distill.prompts": upload(bucket, tmp_path, 16), "distill.max_tokens": 8}
    settings |= {"training.steps": 2, "learn.epochs": 3, "capture.flush_seconds": 2}
    file, config = shared(settings | {"learn.poll_seconds": 2, "serve.poll_seconds": 1})
    (target, route), found = open_target(config), manifests.render("cpu")
    here, model = manifests.mount("cpu", tmp_path), config.target

    assert run("jobs/generate.py", file)["prompts"] == 16
    [traces] = route.store.root.glob("traces/*/*")
    written = traces.stat().st_mtime
    entrypoint = shlex.split(here(found["RayJob"]["spec"]["entrypoint"]))
    with submitted(*entrypoint, "--config", file) as job:
        assert result_of(job)["champion"]
    assert traces.stat().st_mtime == written

    deploy(yaml.safe_load(here(found["RayService"]["spec"]["serveConfigV2"])), file, tmp_path)
    wait_until(lambda: list(replicas().values()) == [1, 1], 240)
    assert nodes.running(":replica", nodes.head) and nodes.running(":replica", nodes.second)
    for box in (pod["spec"]["containers"][0] for pod in manifests.pods(found["RayService"])):
        for probe in (x["httpGet"] for name, x in box.items() if name.endswith("Probe")):
            assert call(probe["port"], probe["path"])[0] == 200

    api, seeds, first = client(8000), count(1), replicas()
    replies = live.crowd(api, model, 120, 0)
    plain = tiny.run(target, [tiny.encode(target, tiny.sentences(1)[0])], tiny.greedy(32))
    assert replies[0].choices[0].message.content == target.source.decode(plain[0].answer)
    with submitted("python", "jobs/retrain.py", "--config", CLUSTER, "--config", file) as job:
        while job.process.poll() is None:
            if route.standing().canary:
                live.crowd(api, model, 8, next(seeds))
            with suppress(subprocess.TimeoutExpired):
                job.process.wait(2)
        assert result_of(job)["champion"]
    wait_until(lambda: replicas() == dict.fromkeys(first, 2))

    flags = "--prompts", config.distill.prompts, "--limit", 2, "--max-tokens", 16
    assert "champion has failed" in run(
        "jobs/evaluate.py", file, *flags, "--least-speedup=99", status=1
    )
    assert run("jobs/promote.py", file, 1, "--pin")["aliases"] == ["champion", "pinned"]
    wait_until(lambda: replicas() == dict.fromkeys(first, 1))
    [cron] = manifests.pods(found["CronJob"])
    command = map(here, cron["spec"]["containers"][0]["command"])
    with started(*command, "--config", file, "--home", tmp_path / "pod") as job:
        assert "pinned" in result_of(job)["decision"]

    assert bucket.glob("draftloop/artifacts/**/model.safetensors")
    stored = [x for home in nodes.homes for x in home.rglob("*") if x.is_file()]
    assert {x.suffix for x in stored} & {".parquet", ".safetensors", ".db"} == set()
    assert all((home / ".draftloop/logs/serve.log").exists() for home in nodes.homes)
    runs = route.store.client.search_runs(
        [route.store.client.get_experiment_by_name(route.name).experiment_id]
    )
    assert "-secret" not in str([each.data for each in runs])


def test_24_a_stream_of_90_seconds_outlasts_an_upgrade_that_scales_down(
    nodes, shared, tmp_path, undeployed
):
    document = yaml.safe_load(
        (ROOT / "serving/cluster.yaml").read_text().replace("/app", str(ROOT))
    )
    slow = {"PYTHONPATH": str(ROOT / "tests/serve/stalling"), "STALL_FOLDER": str(tmp_path)}
    settings = STAGES | {"stages.serve": {"cpus": 0.5, "gpus": 0}, "engine.budget": 0}
    file, config = shared(settings | {"serve.replicas": 2})
    deploy(document, file, tmp_path, env_vars=slow | {"STEP_SECONDS": "0.4"})
    wait_until(lambda: len(replicas()) == 2, 240)
    old, body = replicas(), {"ignore_eos": True}
    asked = {"model": config.target, "prompt": "a", "max_tokens": 230, "extra_body": body}
    streams = [client(8000).completions.create(**asked, stream=True) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        reading = [pool.submit(list, stream) for stream in streams]
        deploy(document, shared(settings | {"serve.replicas": 1})[0], tmp_path)
        wait_until(lambda: not replicas().keys() >= old.keys())
        assert not any(stream.done() for stream in reading)
        assert {stream.result()[-1].choices[0].finish_reason for stream in reading} == {"length"}
    wait_until(lambda: len(now := replicas()) == 1 and not now.keys() & old.keys(), 240)


def test_a_job_that_loses_actors_and_a_node_loses_no_record_and_repeats_none(
    nodes, shared, bucket, tmp_path
):
    settings = STAGES | {
        "distill.prompts": upload(bucket, tmp_path, 1920),
        "distill.max_tokens": 32,
    }
    settings |= {"training.steps": 120, "training.checkpoint_seconds": 1}
    file, config = shared(settings | {"training.deepspeed": "training/zero3.json"})
    target, route = open_target(config)
    mlflow = route.store.client

    def shards():
        return sorted(route.store.root.glob("traces/*/*.parquet"))

    def losses():
        [run] = mlflow.search_runs([mlflow.get_experiment_by_name(route.name).experiment_id])
        return sorted((x.step, x.value) for x in mlflow.get_metric_history(run.info.run_id, "loss"))

    def replace_the_second_node():
        nodes.kill_second()
        nodes.start_second()

    with submitted("python", "jobs/distill.py", "--config", CLUSTER, "--config", file) as job:
        for done, total, least, kill in (
            (shards, 30, 2, lambda: nodes.running("Answerer", nodes.head)[0].kill()),
            (shards, 30, 8, replace_the_second_node),
            (losses, 120, 20, lambda: nodes.running("TrainWorker", nodes.head)[0].kill()),
            (losses, 120, 45, lambda: nodes.running("HiddenStateWorker")[0].kill()),
            (losses, 120, 70, replace_the_second_node),
        ):
            job.wait_for(lambda: len(done()) >= least, 300)  # noqa: B023
            assert len(done()) < total
            kill()
        job.process.wait(400)
        assert '"champion": true' in job.process.stdout.read()

    asked = [t.text[: t.prompt_length] for shard in shards() for t in read_traces(shard)]
    assert sorted(asked) == sorted(tiny.encode(target, text) for text in tiny.sentences(1920))
    order = [
        storage.root(config.locations) / "traces" / route.name / x.traces.name
        for x in corpus(config, tmp_path)
    ]
    engine, taps = Engine(target, config.engine), first_taps(config.training, target)
    texts = split(order, config.distill.held_out)[0]
    samples = list(reread(engine, ((x.text, x.prompt_length) for x in texts), taps))
    unbroken = Trainer(target, samples, replace(config.training, optimizer="adamw")).run()
    steps, values = zip(*losses(), strict=True)
    assert steps == tuple(range(1, 121))
    assert values == pytest.approx([metrics["loss"] for metrics in unbroken], rel=1e-3)


def corpus(config, folder):
    target, route = open_target(config)
    return _corpus(config, target, route, (), folder, Suppliers(config, target)).shards


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"stages.train": {"gpus": 1}}, "stages.train (workers: 1, cpus: 1, gpus: 1) cannot be"),
        (
            {"stages.generate.gpus": 1, "cluster.autoscales": True, "cluster.wait_seconds": 2},
            "no room for stages.generate",
        ),
        ({"storage.uri": None}, "home: node 127.0.0.3 does not see"),
        ({"target": "private"}, "target: node 127.0.0.3 does not see"),
        ({"cluster.address": "127.0.0.1:9"}, "--address 127.0.0.1:9: cannot join"),
        ({"token": "e" * 64}, "RAY_AUTH_TOKEN"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused_before_any_work(
    nodes, shared, target_folder, tmp_path, fault, cause
):
    settings = {"cluster.address": GCS} | fault
    env = TOKEN | {"RAY_AUTH_TOKEN": settings.pop("token", TOKEN["RAY_AUTH_TOKEN"])}
    if "target" in settings:
        settings["target"] = str(shutil.copytree(target_folder, nodes.private / "model"))
    file, config = shared(settings)
    flags = "--prompts", tiny.write_prompts(tmp_path / "a.jsonl", 8), "--max-tokens", 8
    flags += "--config", file, "--home", nodes.homes[0] / "own"
    with started(*DRAFTLOOP, "distill", *flags, env=env) as command:
        command.process.wait(120)
        command.finish(2)
        assert cause in command.stderr
    assert list(storage.root(config.locations).glob("traces/*/*")) == []


def test_a_command_does_its_work_at_the_address(nodes, shared, target, tmp_path):
    flags = "--config", shared(STAGES)[0], "--home", tmp_path, "--max-tokens", 8, "--json"
    with started(*DRAFTLOOP, "generate", "owl", "--address", GCS, *flags, env=TOKEN) as command:
        command.wait_for(lambda: nodes.running("ray::Delegate"))
        text = json.loads(command.finish())["text"]
    [plain] = tiny.run(target, [tiny.encode(target, "owl")], Sampling(max_tokens=8))
    assert text == plain.answer_text()


def test_the_one_gpu_config_streams_taps_on_a_private_ray(config, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "a.jsonl", 8)
    flags = "--target", config.target, "--home", config.home, "--prompts", prompts
    sets = (
        "stages.taps.gpus=0",
        "stages.train.gpus=0",
        "stages.train.workers=2",
        "engine.kv_gib=0.1",
    )
    flags += "--config", "configs/one_gpu.yaml", "--max-tokens", 8, *(f"--set={x}" for x in sets)
    with started(*DRAFTLOOP, "distill", *flags, "--json") as command:
        command.wait_for(lambda: "Training" in command.stderr)
        assert json.loads(command.finish())["champion"]
    assert not (config.home / "lessons").exists()
