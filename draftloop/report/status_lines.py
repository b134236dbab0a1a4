"""A route's status in words: as it is, for `status`, and as it changes, for `serve`'s console."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from draftloop.data.status_records import RetrainRecord
from draftloop.registry.versions import Event
from draftloop.report.status import Replica, RouteStatus
from draftloop.rollout.policy import TrialEvidence

_PARTS = 4  # of a retrain's stage, each of which gets a line on the console


def present(status: RouteStatus) -> Iterator[str]:
    yield from map(_replica, status.replicas) if status.replicas else ["No replica serves it."]
    if (captured := status.captured) and captured.requests:
        yield (
            f"Captured: {captured.requests:,} requests, with {captured.tokens:,} answer tokens. "
            f"New since the last retrain: {captured.new_requests:,}, with {captured.new_tokens:,}."
        )
    else:
        yield "Nothing is captured."
    yield _retrain(status.retrain) if status.retrain else f"Next retrain: {_next_retrain(status)}."
    yield from map(_trial, status.trials)
    for format_name, chain in status.chains.items():
        yield (
            f"Exported as {format_name}, the champion makes {chain.tokens_per_step:.2f} tokens per "
            f"step. Set num_speculative_tokens to {chain.draft_tokens}."
        )


def move(event: Event) -> str:
    when = "unknown" if event.time is None else time.strftime("%F %T", time.localtime(event.time))
    return f"{when:19}  {_event(event)}"


def changes(before: Sequence[RouteStatus], after: Sequence[RouteStatus]) -> Iterator[str]:
    """A line for each thing that has happened between two readings."""
    earlier = {(status.target, status.route): status for status in before}
    for status in after:
        for line in _changes(earlier.pop((status.target, status.route), None), status):
            yield f"[{status.route}] {line}"
    for status in earlier.values():
        yield from (f"[{status.route}] Replica {x.name} has stopped." for x in status.replicas)


def _changes(old: RouteStatus | None, new: RouteStatus) -> Iterator[str]:
    retrain, replicas = (old.retrain, old.replicas) if old else (None, [])
    known = {version.version for version in old.versions} if old else set()
    registered = [version for version in new.versions if version.version not in known]
    if new.retrain and _part(new.retrain) != (retrain and _part(retrain)):
        yield _retrain(new.retrain)
    elif retrain and not new.retrain:
        yield "The retrain has ended."
    for version in registered:
        score = version.tokens_per_step and f", at {version.tokens_per_step:.2f} tokens per step"
        gate = f" ({version.decision})" if version.decision else ""
        yield f"Version {version.version} is registered{score or ''}{gate}."
    told = set(old.events if old else ())
    for event in reversed(new.events):
        # A move in MLflow's UI gets its time later, and is no news then.
        if told.isdisjoint({event, event._replace(time=None)}):
            yield _event(event)
    yield from (_replica(replica) for replica in new.replicas if replica not in replicas)
    running = {replica.name for replica in new.replicas}
    yield from (f"Replica {x.name} has stopped." for x in replicas if x.name not in running)


def _part(retrain: RetrainRecord) -> tuple[float, str, int]:
    return retrain.started, retrain.stage, _PARTS * retrain.done // max(1, retrain.total)


def _event(event: Event) -> str:
    return f"Version {event.version}: {event.stage}: {event.reason}."


def _replica(replica: Replica) -> str:
    drafter = f"version {replica.version}" if replica.version else replica.drafter
    if replica.version and replica.drafter:
        drafter = f"{drafter} ({replica.drafter})"
    line = f"Replica {replica.name} drafts with {drafter or 'the drafter of route default'}"
    line += f", and tries version {replica.challenger}." if replica.challenger else "."
    for server in replica.upstreams:
        holds = f"holds version {server['version']}" if server["version"] else "holds no version"
        line += f" {server['url']} {holds if server['up'] else 'is down'}."
    return f"{line} {replica.error}" if replica.error else line


def _retrain(retrain: RetrainRecord) -> str:
    line = f"Retraining (trigger: {retrain.trigger}): {retrain.stage}"
    line += f", {retrain.done}/{retrain.total}" if retrain.total else ""
    if retrain.seconds_left:
        line += f", {_duration(retrain.seconds_left)} left in this stage"
    return f"{line}."


def _next_retrain(status: RouteStatus) -> str:
    if status.pinned:
        return "none while the champion is pinned"
    if (due := status.next_retrain) is None:
        return "none, since neither serve --learn nor retrain --every is running"
    if any("challenger" in version.aliases for version in status.versions):
        return "not before the challenger's trial ends"
    if 0 in (due.tokens_left, due.seconds_left):
        return "due now. It starts once there are enough held-out answers for the gate"
    tokens = due.tokens_left and f"after {due.tokens_left:,} more tokens"
    seconds = due.seconds_left and f"in {_duration(due.seconds_left)}"
    return ", or ".join(part for part in (tokens, seconds) if part)


def _trial(trial: TrialEvidence) -> str:
    rival = f"version {trial.rival}" if trial.rival else "the drafter before it"
    line = (
        f"{trial.kind.capitalize()} of version {trial.version} against {rival}: "
        f"{trial.requests} requests against {trial.rival_requests}, of about {trial.wanted}."
    )
    if trial.set_aside:
        line += f" Another {trial.set_aside} do not count, since neither version drafted much."
    if trial.ratio is None:
        return f"{line} That is too few to compare."
    interval = f"{trial.low:.2f} to {trial.high:.2f}"
    return f"{line} So far it is {trial.ratio:.2f} times as fast ({interval})."


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
