"""The manifests, as kustomize renders them."""

import subprocess
from functools import cache

import yaml

from tests.processes import ROOT

OVERLAYS = "cpu", "gpu", "vllm"


@cache
def text(overlay):
    return subprocess.check_output(["kustomize", "build", ROOT / "k8s" / overlay], text=True)


def render(overlay):
    """By kind."""
    return {document["kind"]: document for document in yaml.safe_load_all(text(overlay))}


def pods(node):
    """Every pod template."""
    if isinstance(node, dict) and "containers" in node.get("spec", {}):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from pods(child)


def mount(overlay, folder):
    """Writes the ConfigMap there. Returns what turns a pod's paths into this machine's."""
    for name, content in render(overlay)["ConfigMap"]["data"].items():
        (folder / name).write_text(content)
    return lambda path: path.replace("/etc/draftloop", str(folder)).replace("/app/", f"{ROOT}/")
