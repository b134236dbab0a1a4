"""Traffic for the learning loop."""

from concurrent.futures import ThreadPoolExecutor

from tests import tiny

# Small enough for the tiny model to go through a cycle in seconds.
QUICK = {
    "capture.flush_seconds": 0.2,
    "training.learning_rate": 0.02,
    "training.epochs": 3,
    "learn.new_tokens": 3000,
    "learn.held_out": 0.25,
    "learn.least_answers": 8,
    "learn.canary_share": 0.5,
    "learn.canary_requests": 12,
    "learn.watch_share": 0.4,
    "learn.poll_seconds": 0.3,
    "serve.poll_seconds": 0.2,
    "engine.budget": 5,
}


def ask(api, model, text, **options):
    messages = [{"role": "user", "content": text}]
    return api.chat.completions.create(
        model=model,
        messages=messages,
        temperature=0,
        max_tokens=32,
        extra_body={"ignore_eos": True},
        **options,
    )


def crowd(api, model, count, seed, **options):
    with ThreadPoolExecutor(8) as pool:
        return list(
            pool.map(lambda text: ask(api, model, text, **options), tiny.sentences(count, seed))
        )


def leaks(data, target, text):
    """Whether `data` holds the text, in words or as a list of token ids."""
    ids = ",".join(map(str, target.source.encode(text)))
    return text.encode() in data or ids.encode() in data.replace(b" ", b"")
