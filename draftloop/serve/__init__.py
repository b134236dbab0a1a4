"""The Ray Serve application. It speaks OpenAI's and Anthropic's APIs, and follows the registry."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


def build_app(args: dict[str, Any]) -> "Application":
    """The entry point for `serve deploy` and `serve run`.

    `args` holds what a config file would, and under `config`, any files to read first.
    """
    from draftloop.config import load_arguments
    from draftloop.serve.app import application

    settings = dict(args)
    return application(load_arguments({}, settings.pop("config", ()), settings))
