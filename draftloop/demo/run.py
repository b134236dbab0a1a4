"""Run the demo: distill, serve, measure, swap under traffic, shift the traffic, learn."""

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
from draftloop.demo.narrator import Narrator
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
SHIFTED = Path(__file__).with_name("shifted.jsonl")
_SWAP_SECONDS = 120
_ALONE = 12  # live requests that each drafter answers one at a time, which the report then shows
_TRIAL_SHARE = 0.3  # of the shifted traffic, which comes only after the retrain


@dataclass(frozen=True)
class Prompts:
    live: list[Prompt]
    unseen: list[Prompt]  # for measuring, and never captured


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
    shifted: Comparison  # the distilled drafter, on the traffic after the shift
    learned: Comparison | None  # on the same prompts, if the retrained version became champion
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


def run_demo(config: Config, narrator: Narrator) -> Report:
    config, first, second = _isolated(config)
    try:
        narrator.say(f"1. Distilling a drafter for {config.target}.", "Distilling")
        version = distill(config, promote=False).version
    except (UserError, SystemExit):  # no later run would find this home, or its samples
        shutil.rmtree(config.home)
        raise

    line = "2. Serving. With no champion yet, the endpoint drafts by lookup."
    narrator.say(line, "Starting the server")
    with serving(config) as address:
        narrator.now("Measuring")
        client = Client(address, first.unseen, config.bench.max_tokens)
        before = client.compare("Measuring lookup")
        narrator.say(f"3. Promoting version {version} while two clients stream.", "Swapping")
        route = Route(Store(config.locations), config.need_target(), config.route)
        during = _swap(client, route, version)
        narrator.now("Measuring")
        after = client.compare("Measuring the distilled drafter")
        _answer(client, first.live[:_ALONE], 1, narrator)

        narrator.say("4. The traffic shifts to prompts of another kind.", "Measuring")
        client = Client(address, second.unseen, config.bench.max_tokens)
        shifted = client.compare("Measuring the same drafter")
        console.print(
            f"Its tokens per step went from {after.tokens_per_step:.2f} "
            f"to {shifted.tokens_per_step:.2f}."
        )
        learning, promoted = _learn(config, client, second.live, narrator)
        narrator.now("Measuring")
        learned = client.compare("Measuring the retrained drafter") if promoted else None
        narrator.now("Stopping the server")
    identical = all(x.identical for x in (before, after, shifted, learned) if x) and all(during)
    home = str(config.home)
    return Report(before, after, len(during), identical, home, shifted, learned, learning)


def _answer(client: Client, prompts: list[Prompt], streams: int, narrator: Narrator) -> None:
    narrator.now(title := f"Answering live requests, {streams} at a time")
    with progress(title, len(prompts)) as update:
        for done, _ in enumerate(client.send(prompts, streams), 1):
            update(done)


def _learn(
    config: Config, client: Client, live: list[Prompt], narrator: Narrator
) -> tuple[str, bool]:
    """Retrain and roll out as `serve --learn` does. Returns the outcome, and if it promoted."""
    learned_from = round(len(live) * (1 - _TRIAL_SHARE))
    live, later = live[:learned_from], cycle(live[learned_from:] or live)
    narrator.say(f"5. Learning from {len(live)} of the new requests.", "Loading the target")
    route_learner = RouteLearner(config, *open_target(config))
    _answer(client, live[:_ALONE], 1, narrator)
    _answer(client, live[_ALONE:], least_limits(config.engine, on_gpu=False).max_requests, narrator)
    time.sleep(2 * config.capture.flush_seconds)
    narrator.say("Retraining.", "Retraining")
    result = route_learner.retrain("demo")
    if not result.challenger:
        return f"ended at the gate ({result.decision})", False
    line = f"6. Version {result.version} has passed the gate, and serves a share of requests."
    narrator.say(line, "The trial goes on")
    while route_learner.route.standing().challenger:
        list(client.send(list(islice(later, 4)), streams=1))
        route_learner.roll_out()
    outcome = route_learner.route.facts(result.version or 0)["rollout"]
    narrator.say(f"Version {result.version} is {outcome}.", "Swapping")
    if promoted := route_learner.route.champion() == result.version:
        time.sleep(2 * config.serve.poll_seconds)
        _answer(client, list(islice(later, _ALONE)), 1, narrator)
        route_learner.roll_out()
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


def _isolated(config: Config) -> tuple[Config, Prompts, Prompts]:
    """A config with a new home and a free port, so that the demo touches nothing of the user's.

    Also returns the prompts from before the shift that are not for distilling, and those after it.
    """
    source = config.distill.prompts or str(PROMPTS)
    first, second = _read(source, config), _read(config.bench.prompts or str(SHIFTED), config)
    trained = min(config.distill.limit or len(first.live), len(first.live))
    values = asdict(config)
    values["home"] = tempfile.mkdtemp(prefix="demo-", dir=make_home(config.home))
    values["registry"]["uri"] = values["storage"]["uri"] = None
    values["distill"] |= {"prompts": source, "limit": trained}
    values["serve"] |= {"port": free_port(), "capture": True}
    return Config.checked(values), replace(first, live=first.live[trained:]), second


def _read(source: str, config: Config) -> Prompts:
    prompts, unseen = list(read_prompts(source, None, config.reading)), config.bench.limit
    if len(prompts) <= unseen:
        raise UserError(f"bench.limit: {source} has only {len(prompts)} prompts.")
    return Prompts(prompts[:-unseen], prompts[-unseen:])
