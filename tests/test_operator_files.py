"""The files in jobs/, pipelines/, training/, serving/ and configs/, the demo and the benchmarks.

Those that need a cluster or Prometheus run in `make test-cluster` and `make test-clients`.
"""

import json
import shlex
import signal
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from sqlalchemy import make_url

from draftloop.cluster.connection import PRIVATE_ENVIRONMENT
from draftloop.config import TrainingConfig, load_config
from draftloop.data.prompts import read_prompts
from draftloop.demo.run import PROMPTS, RECIPE, SHIFTED
from draftloop.drafters.kinds import KINDS
from draftloop.serve.app import CONTROLLER_ENVIRONMENT
from draftloop.serve.ports import free_port
from draftloop.serve.replica_needs import needs_of_serving
from draftloop.train.trainer import drafter_kind
from tests import tiny
from tests.processes import (
    DRAFTLOOP,
    ROOT,
    call,
    client,
    draftloop,
    open_to_others,
    started,
    wait_until,
)
from tests.stores import register

BIN = Path(sys.executable).parent


def test_every_operator_file_is_named_in_a_test():
    """A search of the tests' source, so that a new file is not left without one."""
    folders = "jobs", "pipelines", "training", "serving", "configs"
    files = [path for folder in folders for path in (ROOT / folder).iterdir() if path.is_file()]
    files.remove(ROOT / "jobs/job.py")  # the others import it
    others = [ROOT / "tests/pipelines/test_always_on.py", ROOT / "tests/serve/test_clients.py"]
    others += (ROOT / "tests/cluster").glob("*.py")
    source = "".join(path.read_text() for path in (Path(__file__), *others))
    assert files
    assert [path for path in files if f'"{path.relative_to(ROOT)}"' not in source] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*")), ids=lambda path: path.name)
def test_each_config_loads_and_changes_a_default(path):
    assert load_config([path]) != load_config([])


@pytest.mark.parametrize(
    "name",
    ["serving/serve.yaml", "serving/cluster.yaml", "serving/vllm.yaml", "k8s/base/service.yaml"],
)
def test_each_serve_config_sets_its_proxies_up_as_the_serve_command_does(name):
    found = yaml.safe_load((ROOT / name).read_text())
    deployment = yaml.safe_load(found["spec"]["serveConfigV2"]) if "spec" in found else found
    options = ServeDeploySchema(**deployment).controller_options
    assert options.runtime_env == {"env_vars": CONTROLLER_ENVIRONMENT}


def test_the_vllm_serve_config_gives_each_replica_the_gpus_that_its_vllm_asks_for():
    [application] = yaml.safe_load((ROOT / "serving/vllm.yaml").read_text())["applications"]
    [need] = needs_of_serving(load_config([], application["args"]))
    assert (need.workers, need.each.gpus) == (1, 2)


def test_the_image_has_gkes_driver_paths_and_the_driver_of_a_plain_postgresql_uri():
    words = shlex.split((ROOT / "k8s/Dockerfile").read_text(), comments=True)
    driver = make_url("postgresql://db/mlflow").get_driver_name()
    assert {f"{driver}[binary]", f"{driver}-binary"} & set(words)
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in words
    assert "PATH=$PATH:/usr/local/nvidia/bin" in words


RECIPES = {
    "eagle3": "training/eagle3.yaml",
    "hydra": "training/hydra.yaml",
    "dflash": "training/dflash.yaml",
    "medusa": "training/medusa.yaml",
    "kangaroo": "training/kangaroo.yaml",
    "ppd": "training/ppd.yaml",
    "gumiho": "training/gumiho.yaml",
    "mtp": "training/mtp.yaml",
    "lm": "training/lm.yaml",
}
READ_FROM_A_MODEL = {
    "shape",
    "tied",
    "pace",
    "tap_norm",
    "norm_before_residual",
    "norm_output",
    "causal_layers",
    "correction",
    "rope",
    "own_embedding",
    "rooted_window",
}


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.trainable])
def test_each_trained_kind_has_a_recipe_that_states_its_defaults(kind):
    recipe = load_config([ROOT / RECIPES[kind]]).training
    assert replace(recipe, options={}) == TrainingConfig(kind=kind)
    _, options = drafter_kind(recipe)
    assert options == type(options)()
    assert set(recipe.options) == set(asdict(options)) - READ_FROM_A_MODEL


@pytest.mark.ray
def test_the_bootstrap_pipeline_selects_a_kind_and_leaves_a_better_champion_in_place(
    config, route, checkpoint, tmp_path
):
    route.promote(register(route, checkpoint))
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 8, seed=3)
    files = "--config", "configs/laptop.yaml"
    # The champion reads other taps than the newcomer, so its samples have to be rebuilt.
    sets = f"distill.prompts={prompts}", f"bench.prompts={prompts}", "training.kind=auto"
    sets += "training.candidates=[medusa, kangaroo+suffix]", "training.audition_steps=2"
    flags = "--target", config.target, "--home", config.home, *(f"--set={each}" for each in sets)
    distilled, measured = draftloop("run", "pipelines/bootstrap.yaml", *files, *flags)

    assert (distilled["result"]["version"], route.champion()) == (2, 1)
    speeds = distilled["result"]["audition"]
    assert set(speeds) == {"medusa", "kangaroo+suffix"}
    assert route.versions()[1].kind == max(speeds, key=speeds.get)
    assert route.versions()[1].decision.startswith("rejected")
    rows = [(row["name"], row["identical"]) for row in measured["result"]]
    assert rows == [("plain", True), ("lookup", True), ("champion", True)]


def test_the_scheduled_pipeline_goes_on_until_it_is_stopped(config):
    flags = "--target", config.target, "--home", config.home, "--set", "learn.every_seconds=0.2"
    with started(*DRAFTLOOP, "run", "pipelines/scheduled.yaml", *flags) as run:
        lines = [run.process.stdout.readline() for _ in range(2)]
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert all(line.startswith("Nothing was trained (waiting") for line in lines)


@contextmanager
def ray_head():
    """A cluster as an operator starts it, kept on loopback and away from metadata addresses."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        env = PRIVATE_ENVIRONMENT | {"HOME": home, "PATH": f"{BIN}:/usr/bin:/bin"}
        names = "port", "dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port"
        ports = {name: free_port() for name in names}
        flags = [f"--{name}={port}" for name, port in ports.items()]
        flags += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-host=127.0.0.1"]
        flags += [f"--temp-dir={home}", "--num-cpus=2", "--object-store-memory=100000000"]
        with started(BIN / "ray", "start", "--head", "--block", *flags, env=env) as head:
            head.wait_for(lambda: (Path(home) / "ray_current_cluster").exists())
            yield f"--address=http://127.0.0.1:{ports['dashboard-port']}", env


@pytest.mark.ray
def test_a_submitted_job_distills_what_a_deployed_endpoint_serves(config, tmp_path):
    prompts, port = tiny.write_prompts(tmp_path / "prompts.jsonl", 8), free_port()
    deployment = yaml.safe_load((ROOT / "serving/serve.yaml").read_text())
    deployment["http_options"]["port"] = port
    deployment["applications"][0]["args"] |= {"target": config.target, "home": str(config.home)}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(deployment))
    flags = "--target", config.target, "--prompts", prompts, "--home", config.home
    job = "--working-dir", ".", "--", "python", "jobs/distill.py", *flags, "--max-tokens", 16

    with ray_head() as (address, env):
        with started(BIN / "ray", "job", "submit", address, *job, env=env) as submitted:
            assert '"champion": true' in submitted.finish()
        with started(BIN / "serve", "deploy", address, tmp_path / "serve.yaml", env=env) as deploy:
            deploy.finish()
        wait_until(lambda: call(port, "/health")[0] == 200, seconds=180)
        response = client(port).completions.create(model=config.target, prompt="the owl")
        assert response.speculation["version"] == 1
        logs = [x.read_text() for x in Path(env["HOME"]).glob("session_latest/logs/worker*.err")]
        assert "request=" in "".join(logs)
        assert "slow clients' replies" not in "".join(logs)  # so the proxy sends acks
        assert open_to_others(config.home) == []


@pytest.mark.ray
def test_the_demo_tells_its_story_in_a_home_of_its_own(config, route, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 200)
    sets = f"target={config.target}", f"distill.prompts={prompts}", "bench.limit=3"
    sets += (
        f"bench.prompts={prompts}",
        "distill.limit=12",
        "distill.max_tokens=32",
        "bench.max_tokens=32",
        "learn.canary_requests=8",
        "engine.budget=5",  # drafting for so small a target does not pay
    )
    report = draftloop("demo", "--home", config.home, *(f"--set={each}" for each in sets))
    assert report["identical"]
    assert report["requests_during_swap"] > 2
    assert report["after"]["tokens_per_step"] > 1
    assert report["shifted"]["identical"]
    assert report["learning"].startswith("ended with version 2")
    assert (route.versions(), Path(report["home"]).parent) == ([], config.home)


def test_the_demo_has_enough_different_prompts_to_measure_on_unseen_ones():
    recipe = load_config([RECIPE])
    texts = [prompt.messages[0]["content"] for prompt in read_prompts(str(PROMPTS))]
    assert len(set(texts)) == len(texts) >= recipe.distill.limit + recipe.bench.limit
    shifted = [prompt.messages[0]["content"] for prompt in read_prompts(str(SHIFTED))]
    assert len(set(shifted) - set(texts)) == len(shifted) > 10 * recipe.bench.limit


def test_the_load_benchmark_sets_budgets_beside_plain_decoding(config, route, checkpoint, tmp_path):
    route.promote(register(route, checkpoint))
    flags = "--target", config.target, "--home", config.home, "--streams", 2, "--tokens", 1
    prompts = "--prompts", tiny.write_prompts(tmp_path / "prompts.jsonl", 2)
    with started(sys.executable, "benchmarks/load.py", *flags, *prompts, "--lengths", 3) as run:
        rows = {row["name"]: row for row in map(json.loads, run.finish().splitlines())}
    assert rows["good, 3"]["tokens_per_step"] > 1.5 > rows["useless, 3"]["tokens_per_step"]
    assert rows["plain"]["nodes_per_step"] == 0 < rows["good, measured"]["nodes_per_step"]


def test_the_family_benchmark_trains_and_measures(config, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 8)
    flags = "--target", config.target, "--prompts", prompts, "--work", tmp_path, "--max-tokens", 24
    for action in (
        ("train", "--kinds", "hydra:loss=lk"),
        ("measure", "--kinds", "hydra:loss=lk+recycle"),
    ):
        with started(sys.executable, "benchmarks/family.py", *action, *flags) as run:
            row = json.loads(run.finish())
    assert row["identical"]
    assert row["tokens_per_step"] > 1


def test_the_parity_benchmark_runs(config, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", 2)
    command = sys.executable, "benchmarks/parity.py", "--target", config.target, prompts
    with started(sys.executable, "benchmarks/footprint.py", *command, "--home", config.home) as run:
        assert json.loads(run.finish())["identical"] == 2
        assert "GB at the peak" in run.stderr


def test_the_peer_comparison_runs_as_far_as_it_needs_no_build(config, checkpoint, tmp_path):
    tiny.write_prompts(tmp_path / "math_test.jsonl", 3)
    models = "--target", config.target, "--small", config.target, "--math", checkpoint
    folders = "--data", tmp_path, "--work", tmp_path, "--home", config.home
    flags = "--limit", 3, "--max-tokens", 12, "--only", "rows", "transformers", "samples"
    with started(sys.executable, "benchmarks/peers.py", *models, *folders, *flags) as run:
        lines = list(map(json.loads, run.finish().splitlines()))
    assert [line["rows"] for line in lines if line["section"] == "rows"] == [1, 4, 8, 12]
    exact = [x for x in lines if x["section"] == "transformers" and "float32" in x["name"]]
    assert [line["identical"] for line in exact] == [True] * 4
    assert sum(line["with_prefill"] > 0 for line in lines if line["section"] == "samples") == 3
