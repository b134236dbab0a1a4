"""Run the demo: distill, serve, measure, swap under traffic, learn from traffic."""

import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from itertools import count, cycle, islice
from pathlib import Path

from draftloop.bench.interleave import Answer, Case, run_interleaved
from draftloop.bench.remote import Remote
from draftloop.bench.rows import summarise
from draftloop.config import Config
from draftloop.data.prompts import Prompt, read_prompts
from draftloop.engine.capacity import least_limits
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.pipelines.distill import distill
from draftloop.pipelines.learner import RouteLearner
from draftloop.pipelines.progress import console, progress
from draftloop.registry.resolve import open_target
from draftloop.registry.store import Store
from draftloop.registry.versions import Route
from draftloop.serve.app import serving
from draftloop.serve.ports import free_port
from draftloop.storage.home import make_home

RECIPE = Path(__file__).with_name("recipe.yaml")
PROMPTS = Path(__file__).with_name("prompts.jsonl")
_SWAP_SECONDS = 120


@dataclass(frozen=True)
class Comparison:
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float
    tokens_per_step: float
    identical: bool


@dataclass(frozen=True)
class Report:
    before: Comparison
    after: Comparison
    requests_during_swap: int
    identical: bool
    home: str
    learned: Comparison | None  # if the retrained version became champion
    learning: str


class Client:
    """Sends greedy requests to the endpoint. It measures on prompts that no drafter has seen."""

    def __init__(self, address: str, prompts: list[Prompt], max_tokens: int) -> None:
        self._server, self._sampling = Remote.at(address), Sampling(max_tokens=max_tokens)
        self._cases = [Case(prompt, [], self._sampling) for prompt in prompts]
        self._plain: list[Answer] = []  # plain decoding's, for each case
        self.stopped = threading.Event()

    def compare(self, title: str) -> Comparison:
        """Time each prompt with speculation off and on, so that both meet the same load."""
        systems, done = {"plain": self._server.plain(), "fast": self._server}, count(1)
        with progress(title, len(self._cases)) as update:
            results = run_interleaved(systems, self._cases, on_done=lambda _: update(next(done)))
        self._plain = [batch.answers[0] for batch in results["plain"]]
        plain, fast = summarise(results)
        speeds = fast.tokens_per_second, plain.tokens_per_second, fast.speedup
        return Comparison(*speeds, fast.tokens_per_step or 1.0, fast.identical)

    def send(self, prompts: list[Prompt], streams: int) -> Iterator[object]:
        """Send the prompts as live traffic, which the endpoint may capture."""
        live = replace(self._server, extra={"store": True})
        with ThreadPoolExecutor(streams) as clients:
            yield from clients.map(lambda x: live([Case(x, [], self._sampling)], 0), prompts)

    def until(self, version: int) -> list[bool]:
        """Keep asking until `version` answers. Returns whether each text was plain decoding's."""
        same, deadline = [], time.monotonic() + _SWAP_SECONDS
        for case, plain in cycle(zip(self._cases, self._plain, strict=True)):
            [answer] = self._server([case], 0).answers
            same.append(answer.text == plain.text)
            if answer.version == version or self.stopped.is_set():
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"Version {version} was not swapped in.")
        return same


def run_demo(config: Config) -> Report:
    config, live, unseen = _isolated(config)
    try:
        console.print(f"1. Distilling a drafter for {config.target}.")
        version = distill(config, promote=False).version
    except (UserError, SystemExit):  # no later run would find this home, or its samples
        shutil.rmtree(config.home)
        raise

    console.print("2. Serving. With no champion yet, the endpoint drafts by lookup.")
    with serving(config) as address:
        client = Client(address, unseen, config.bench.max_tokens)
        before = client.compare("Measuring before")
        console.print(f"3. Promoting version {version} while two clients stream.")
        route = Route(Store(config.locations), config.need_target(), config.route)
        during = _swap(client, route, version)
        after = client.compare("Measuring after")
        console.print(f"4. Learning from {len(live)} more requests.")
        learning, promoted = _learn(config, client, live)
        learned = client.compare("Measuring again") if promoted else None
    identical = all(x.identical for x in (before, after, learned) if x) and all(during)
    return Report(before, after, len(during), identical, str(config.home), learned, learning)


def _learn(config: Config, client: Client, live: list[Prompt]) -> tuple[str, bool]:
    """Retrain and roll out as `serve --learn` does. Returns the outcome, and if it promoted."""
    route_learner = RouteLearner(config, *open_target(config))
    at_once = least_limits(config.engine, on_gpu=False).max_requests
    with progress("Answering", len(live)) as update:
        for done, _ in enumerate(client.send(live, at_once), 1):
            update(done)
    time.sleep(2 * config.capture.flush_seconds)
    console.print("Retraining.")
    result = route_learner.retrain("demo")
    if not result.challenger:
        return f"ended at the gate ({result.decision})", False
    console.print(f"Version {result.version} has passed the gate, and serves a share of requests.")
    again = cycle(live)
    while route_learner.route.standing().challenger:
        list(client.send(list(islice(again, 32)), streams=16))
        route_learner.roll_out()
    promoted = route_learner.route.champion() == result.version
    time.sleep(2 * config.serve.poll_seconds)
    outcome = route_learner.route.facts(result.version or 0)["rollout"]
    return f"ended with version {result.version} {outcome}", promoted


def _swap(client: Client, route: Route, version: int) -> list[bool]:
    with ThreadPoolExecutor(2) as clients:
        streams = [clients.submit(client.until, version) for _ in range(2)]
        try:
            time.sleep(1)
            route.promote(version)
            route.record(version, "promoted", "the demo swapped it in")
            return [same for stream in streams for same in stream.result()]
        finally:
            client.stopped.set()


def _isolated(config: Config) -> tuple[Config, list[Prompt], list[Prompt]]:
    """A config with a new home and a free port, so that the demo touches nothing of the user's.

    Also returns the prompts for live traffic, and those for measuring.
    """
    source = config.distill.prompts or str(PROMPTS)
    prompts = list(read_prompts(source, None, config.reading))
    trained = min(config.distill.limit or len(prompts), len(prompts) - config.bench.limit)
    if trained < 1:
        raise UserError(f"bench.limit: {source} has only {len(prompts)} prompts.")
    values = asdict(config)
    values["home"] = tempfile.mkdtemp(prefix="demo-", dir=make_home(config.home))
    values["registry"]["uri"] = values["storage"]["uri"] = None
    values["distill"] |= {"prompts": source, "limit": trained}
    values["serve"] |= {"port": free_port(), "capture": True}
    unseen = len(prompts) - config.bench.limit
    return Config.checked(values), prompts[trained:unseen], prompts[unseen:]
