"""Outside tools, unchanged, against the real command. `make test-clients` runs these."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from draftloop.engine.options import Sampling
from draftloop.serve.ports import free_port
from tests import tiny
from tests.processes import DRAFTLOOP, ROOT, call, client, started

pytestmark = [pytest.mark.clients, pytest.mark.ray]
TOOLS = os.pathsep.join(
    [*(f"{sys.prefix}/{x}/bin" for x in ("clients", "prometheus/usr")), os.environ["PATH"]]
)


@pytest.fixture(scope="module")
def port(target_folder, tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("home")
    flags = "--target", target_folder, "--home", home, "--port", port, "--set=engine.budget=5"
    with started(*DRAFTLOOP, "serve", *flags) as server:
        server.wait_for(lambda: "Serving" in server.stderr)
        yield port


def run(tool, *arguments, cwd):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cwd / "hub"), "NO_PROXY": "127.0.0.1"}
    command = [shutil.which(tool, path=TOOLS), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm(port, path, tmp_path):
    run(
        "guidellm", "run",
        "--backend", f"kind=openai_http,target=http://127.0.0.1:{port},request_format={path}",
        "--profile", "kind=concurrent,streams=4",
        "--constraint", "kind=max_requests,count=12",
        "--data", "kind=synthetic_text,prompt_tokens=40,output_tokens=20",
        cwd=tmp_path,
    )  # fmt: skip
    requests = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"][0]["requests"]
    assert requests["errored"] == []
    assert [x["output_tokens"] for x in requests["successful"]] == [20] * 12


def test_lm_eval_generates_and_scores_as_transformers_does(port, target, target_folder, tmp_path):
    rows = [{"text": text, "end": " owl"} for text in tiny.sentences(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    data |= {"test_split": "test", "doc_to_text": "text", "doc_to_target": "end"}
    tasks = {
        "write": {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 12},
        },
        "score": {"output_type": "loglikelihood"},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | task))
    address = f"base_url=http://127.0.0.1:{port}/v1/completions"
    run(
        "lm_eval", "--model", "local-completions", "--batch_size", 2, "--tasks", "write,score",
        "--model_args", f"model={target_folder},{address},max_length=200",
        "--include_path", tmp_path, "--output_path", "out", "--log_samples",
        cwd=tmp_path,
    )  # fmt: skip
    written, scored = (
        [
            json.loads(x)["resps"][0][0]
            for x in next(tmp_path.glob(f"out/*/samples_{name}*")).read_bytes().splitlines()
        ]
        for name in tasks
    )
    model = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    for row, text, (logprob, _) in zip(rows, written, scored, strict=True):
        [plain] = tiny.run(target, [target.source.encode(row["text"])], Sampling(max_tokens=12))
        assert text == plain.answer_text()
        tokens = torch.tensor(target.source.encode(row["text"] + row["end"]))
        scores = model(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])
        assert float(logprob) == pytest.approx(scores[-4:].sum().item(), abs=1e-3)


def test_prometheus_scrapes_the_server_and_every_dashboard_query_has_data(
    port, target_folder, tmp_path
):
    settings = yaml.safe_load((ROOT / "serving/prometheus.yaml").read_text())
    settings["global"]["scrape_interval"] = "1s"
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{port}"]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    shutil.copy(ROOT / "serving/alerts.yaml", tmp_path)
    run("promtool", "check", "config", "prometheus.yaml", cwd=tmp_path)
    panels, web = json.loads((ROOT / "serving/dashboard.json").read_text())["panels"], free_port()

    def has_data(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
        status, reply = call(web, f"/api/v1/query?{urlencode({'query': query})}")
        return status == 200 and any(x["value"][1] != "NaN" for x in reply["data"]["result"])

    def all_have_data():
        client(port).completions.create(
            model=str(target_folder), prompt="a cat", temperature=0, max_tokens=60
        )
        return all(has_data(query["expr"]) for panel in panels for query in panel["targets"])

    flags = f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"
    with started(
        shutil.which("prometheus", path=TOOLS), *flags, f"--web.listen-address=127.0.0.1:{web}"
    ) as prometheus:
        prometheus.wait_for(all_have_data, seconds=60)
        assert not has_data("draftloop:no_such_metric")


@pytest.mark.parametrize(("tokens", "accepted", "fires"), [(170, 70, True), (290, 190, False)])
def test_the_alert_fires_when_acceptance_falls(tokens, accepted, fires, tmp_path):
    rises = {"steps": (100, 100), "drafted_tokens": (500, 500)}
    rises |= {"step_tokens": (300, tokens), "accepted_tokens": (200, accepted)}
    series = [
        {
            "series": f'draftloop:{name}_total{{route="sql"}}',
            "values": f"0+{old}x600 {601 * old}+{new}x60",
        }
        for name, (old, new) in rises.items()
    ]
    alerts = [{"labels": "{}", "value": 1}] if fires else []
    query = 'count(ALERTS{alertname="DraftloopAcceptanceFalling", alertstate="firing"})'
    checks = [{"expr": query, "eval_time": "11h", "exp_samples": alerts}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "case.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(Path(ROOT, "serving/alerts.yaml"))], "tests": [case]})
    )
    run("promtool", "test", "rules", "case.yaml", cwd=tmp_path)
