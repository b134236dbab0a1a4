"""The real servers behind a cluster. Their ports are fixed, since the network is the tests' own."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import fsspec
import psutil

from tests.cluster import manifests
from tests.processes import call, started

S3, MLFLOW = "http://127.0.0.1:8333", "http://localhost:5000"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "a-secret-to-keep"}
HEAD, SECOND = "127.0.0.2", "127.0.0.3"
GCS, DASHBOARD = f"{HEAD}:6379", "http://127.0.0.1:8265"
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "f" * 64}


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextmanager
def seaweedfs(folder):
    login = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
    identity = {"name": "tester", "credentials": [login], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = f"-dir={folder}", "-ip=127.0.0.1", "-s3", f"-s3.config={folder / 's3.json'}"
    sizes = "-volume.max=100", "-master.volumeSizeLimitMB=256", "-master.telemetry=false"
    with started("weed", "server", *flags, *sizes, "-volume.preStopSeconds=0") as server:
        server.wait_for(lambda: listens(8333))
        bucket = fsspec.filesystem("s3", endpoint_url=S3, use_listings_cache=False)

        def writable():
            with suppress(OSError):
                bucket.exists("draftloop") or bucket.mkdir("draftloop")
                bucket.pipe("draftloop/ready", b"yes")
                return True

        server.wait_for(writable)
        yield bucket
        server.process.kill()  # it would take half a minute


@contextmanager
def postgresql(folder):
    not_root = "unshare", "--map-user=65534"
    subprocess.run([*not_root, "initdb", "-D", folder, "-U", "mlflow", "--no-sync"], check=True)
    with started(*not_root, "postgres", "-D", folder, "-k", "", "-F") as server:
        server.wait_for(lambda: "ready to accept" in server.stderr)
        yield "postgresql://mlflow@127.0.0.1/postgres"


@contextmanager
def mlflow(database):
    """As its manifest starts it."""
    [box] = manifests.render("cpu")["Deployment"]["spec"]["template"]["spec"]["containers"]
    env = {entry["name"]: entry["value"] for entry in box["env"]}
    secret = {"MLFLOW_BACKEND_STORE_URI": database, "AWS_ENDPOINT_URL": S3}
    with started(*box["command"], env=env | secret, quiet=True) as server:
        server.wait_for(lambda: call(5000, box["startupProbe"]["httpGet"]["path"])[0] == 200)
        yield


class Nodes:
    """Two Ray nodes, of 2 CPUs each. The second sees nothing that is under `private`."""

    def __init__(self, folder, running: ExitStack):
        self.private, self._folder, self._running = folder / "private", folder, running
        self.homes = self.private / "home", folder / "home"
        for home in self.homes:
            home.mkdir(parents=True)
            (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        flags = "--head", "--dashboard-host=127.0.0.1", f"--temp-dir={self.private}/ray"
        self.head = self._start(0, HEAD, "ray", "start", *flags)
        self.head.wait_for(lambda: (self.private / "ray/ray_current_cluster").exists())
        self.start_second()

    def start_second(self):
        hidden = "unshare", "--mount", "sh", "-c", f'mount -t tmpfs x {self.private} && exec "$@"'
        flags = f"--address={GCS}", "--dashboard-agent-listen-port=0"
        self.second = self._start(1, SECOND, *hidden, "-", "ray", "start", *flags)
        self.second.wait_for(lambda: self.running("RuntimeEnvAgent", self.second))

    def kill_second(self):
        for process in self.second.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def running(self, title, *nodes):
        found = []
        for node in nodes or (self.head, self.second):
            for process in node.family():
                with suppress(psutil.NoSuchProcess):
                    found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def _start(self, number, address, *command):
        flags = f"--node-ip-address={address}", "--num-cpus=2", "--object-store-memory=200000000"
        ports = "--min-worker-port=0", "--max-worker-port=0"
        env = TOKEN | {"HOME": str(self.homes[number]), "RAY_worker_niceness": "0"}
        env |= {"NUMBA_CACHE_DIR": str(self._folder / "numba"), "PATH": os.environ["PATH"]}
        node = started(*command, "--block", *flags, *ports, env=env, quiet=True)
        return self._running.enter_context(node)
