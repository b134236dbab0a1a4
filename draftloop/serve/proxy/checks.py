"""The mistakes that `serve` can name before it starts a proxy."""

from dataclasses import replace

from draftloop.backends.upstream import NoDrafter, NoPlugin, Unreachable, WrongKey, connect
from draftloop.cluster.logs import log
from draftloop.config import Config
from draftloop.data.hidden_states import check_prefill
from draftloop.errors import UserError
from draftloop.pipelines.runtime import runtime_of
from draftloop.registry.resolve import open_target
from draftloop.registry.standing import CHAMPION
from draftloop.rollout.exports import Exports, Misfit
from draftloop.rollout.fleet import Fleet
from draftloop.train.trainer import first_taps

_LEAVE_ALONE = "To leave its drafter as it is, pass --drafter none."


def check_settings(config: Config) -> None:
    backend = config.backend
    if backend.kind == "vllm" and backend.upstreams:
        raise UserError("Give --upstream for servers that you run, or --backend vllm. Not both.")
    if backend.kind != "vllm" and (backend.args or backend.python):
        raise UserError("backend.args and backend.python are for --backend vllm. Pass that too.")
    if not backend.native and config.capture.branches:
        raise UserError("capture.branches: only the native engine has rejected drafts to keep.")
    if backend.kind == "vllm" and config.engine.quantization:
        raise UserError("--quantization is for the native engine. Give vLLM's in backend.args.")
    if not backend.native and config.relaxed_routes:
        raise UserError(
            "engine.acceptance: vLLM and SGLang cannot apply a relaxed rule. Set it to exact, or "
            "serve with the native back end."
        )
    if backend.upstreams and config.serve.served_model_name:
        raise UserError(
            "With --upstream, your servers name the model. Give them that flag instead."
        )
    if not backend.native and config.drafter not in (CHAMPION, "none"):
        raise UserError(
            f"--drafter {config.drafter} needs the native back end. With vLLM or SGLang, give "
            "champion and `promote` the version that you want, or none to leave drafters alone."
        )


def checked_proxy(config: Config) -> Config:
    """Returns the config, pinned to the target's revision if that was read."""
    if config.backend.upstreams:
        _check_models(config.backend.upstreams, config.need_target())
        if config.drafter == CHAMPION:
            _check_drafters(config)
    if not (config.serve.capture or config.serve.learn):
        return config
    target, route = open_target(config)  # traces are filed by its fingerprint
    if config.serve.learn:
        (runtime := runtime_of(route, target)).check()
        taps = first_taps(runtime.recipe(config.training), target)
        if not config.backend.extractor:
            check_prefill(target, taps, here=False)
    return replace(config, revision=target.source.revision)


def _check_models(urls: list[str], target: str) -> None:
    """One server that is down must not keep the proxy from standing in front of the others."""
    down = []
    for url in urls:
        try:
            with connect(url) as upstream:
                upstream.check(target)
        except Unreachable as error:
            down.append(error)
    if len(down) == len(urls):
        raise down[0]
    for absent in down:
        log.warning("%s It gets requests once it answers.", absent)


def _check_drafters(config: Config) -> None:
    """A server that takes no drafter will do only while there is none to give it."""
    with Fleet.of_upstreams(config) as fleet:
        champion = fleet.route.champion()
        try:
            fleet.check()
        except (NoPlugin, NoDrafter, WrongKey) as error:
            if config.serve.learn:
                raise
            if champion is not None:
                raise UserError(f"{error} {_LEAVE_ALONE}") from None
            log.warning("%s Until then, no drafter can be rolled out to it.", error)
        slots = {url: server.slot for url, server in fleet.servers.items() if server.slot}
    if champion is None or not slots:
        return
    url, slot = slots.popitem()  # they all have one shape
    with Exports(lambda: open_target(config)[0]) as exports:
        try:
            exports.of(fleet.route, champion, slot)
        except Misfit as misfit:
            if not config.serve.learn:  # which trains one that fits
                raise UserError(f"{url}: {misfit} {_LEAVE_ALONE}") from None
            log.warning("%s: %s", url, misfit)
