"""Requests to a proxy, and what it has captured."""

import json

from draftloop.data.traces import read_traces

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "a cat"}]


def ask(proxy, prompt="a cat", headers=None, **fields):
    return proxy.http.post(TEXT, json={"prompt": prompt, **fields}, headers=headers)


def events(text):
    assert text.endswith("\n\n")
    payloads = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    return [x if x == "[DONE]" else json.loads(x) for x in payloads]


def stored(config):
    files = config.home.glob("traffic/*/*.parquet")
    return sorted((x for file in files for x in read_traces(file)), key=lambda x: x.created)


def prompts(config):
    return [bytes(trace.text[: trace.prompt_length]).decode() for trace in stored(config)]
