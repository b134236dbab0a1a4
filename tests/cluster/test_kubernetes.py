"""The manifests before a real API server, and no pod is run.

KubeRay's definitions are used where a copy lies beside the checkout. Elsewhere stand-ins take their
place, so that the pods and the other objects are still checked, but not KubeRay's own fields.
"""

import gzip
import json
import shlex
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from draftloop.cluster.resources import Need, Resources, shortfall
from draftloop.config import load_config
from draftloop.serve.replica_needs import needs_of_serving
from tests.cluster import manifests
from tests.processes import ROOT, started

pytestmark = pytest.mark.cluster
DEFINITIONS = ROOT.parent / "shared/data/kuberay"
each_overlay = pytest.mark.parametrize("overlay", manifests.OVERLAYS)


def stand_in(kind):
    """A definition of that kind that accepts any fields."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.ray.io"},
        "spec": {
            "group": "ray.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def definitions():
    if DEFINITIONS.exists():
        return [gzip.decompress(path.read_bytes()).decode() for path in DEFINITIONS.iterdir()]
    return [json.dumps(stand_in(kind)) for kind in ("RayJob", "RayService")]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kube")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    key = rsa.generate_private_key(65537, 2048).private_bytes(*form, serialization.NoEncryption())
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    settings = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": "test",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the accounts
    }

    def run(*arguments, given=None):
        login = "--server=https://127.0.0.1:6443", "--token=token", "--insecure-skip-tls-verify"
        command = "kubectl", *login, f"--cache-dir={folder}", "--kubeconfig=/dev/null", *arguments
        return subprocess.run(command, input=given, capture_output=True, text=True, check=False)

    with (
        started("etcd", f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync", quiet=True),
        started("kube-apiserver", *(f"--{k}={v}" for k, v in settings.items()), quiet=True) as api,
    ):
        api.wait_for(lambda: run("get", "--raw=/readyz").stdout == "ok")
        for definition in definitions():
            run("create", "-f-", given=definition).check_returncode()
        run("wait", "--for=condition=Established", "crd", "--all").check_returncode()
        yield run


@each_overlay
def test_an_overlay_and_each_of_its_pods_is_accepted(kubectl, overlay):
    apply = "apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-f-"
    applied = kubectl(*apply, given=manifests.text(overlay))
    assert (applied.returncode, applied.stderr) == (0, "")
    mistakes = {"Forbid": "Never"}
    if DEFINITIONS.exists():
        mistakes["rayClusterDeletionDelay"] = "deletionDelay"
    for right, wrong in mistakes.items():
        assert kubectl(*apply, given=manifests.text(overlay).replace(right, wrong)).returncode

    templates = list(manifests.pods(manifests.render(overlay)))
    assert len(templates) == 7
    create = "create", "--dry-run=server", "--validate=strict", "--namespace=draftloop", "-f-"
    for template in templates:
        pod = json.dumps(template | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}})
        assert kubectl(*create, given=pod).stderr == ""
        as_root = pod.replace('"runAsUser": 1000', '"runAsUser": 0')
        assert "PodSecurity" in kubectl(*create, given=as_root).stderr
        assert {box["image"] for box in template["spec"]["containers"]} == {f"draftloop:{overlay}"}


@each_overlay
def test_the_stages_fit_the_pods_and_no_pod_ends_before_its_streams(overlay, tmp_path):
    manifests.mount(overlay, tmp_path)
    config, found = load_config(sorted(tmp_path.iterdir())), manifests.render(overlay)
    service = found["RayService"]["spec"]
    [serving] = service["rayClusterConfig"]["workerGroupSpecs"]
    [distilling] = found["RayJob"]["spec"]["rayClusterSpec"]["workerGroupSpecs"]

    def short(group, *stages):
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        node = {"CPU": float(limits["cpu"]), "GPU": float(limits.get("nvidia.com/gpu", 0))}
        stated = {name: getattr(config.stages, name) for name in stages}
        most = config.serve.replica_range[1]
        needs = [
            Need(
                name,
                most if name == "serve" else getattr(x, "workers", 1),
                Resources(0, 0).unless(x),
            )
            for name, x in stated.items()
        ]
        return shortfall(needs, [node] * group["maxReplicas"])

    assert short(serving, "serve") is None
    limits = serving["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert needs_of_serving(config)[0].each.gpus == float(limits.get("nvidia.com/gpu", 0))
    for phase in ["generate"], ["train", "taps"], ["evaluate"]:
        assert short(distilling, *phase) is None
    pod, drain = serving["template"]["spec"], config.serve.drain_seconds
    pause = int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert service["rayClusterDeletionDelaySeconds"] > drain > 90
    assert pod["terminationGracePeriodSeconds"] > pause >= drain


def test_the_image_gets_every_file_that_a_pod_runs():
    lines = (ROOT / "k8s/Dockerfile").read_text().splitlines()
    copied = [name for x in lines if x.startswith("COPY") for name in shlex.split(x)[1:-1]]
    assert all((ROOT / name).exists() for name in copied)
    used = {x.split("/")[2] for x in manifests.text("cpu").split() if x.startswith("/app/")}
    assert used == {"jobs"} <= set(copied)
