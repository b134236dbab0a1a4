"""Sparse attention as a drafter: its acceptance and speed-up after a long prompt.

    python benchmarks/sparse.py --target MODEL --prompts test.jsonl --context 6000

Prompts are run together into one text of `--context` tokens, and each request adds one more prompt
to it. So the text is prefilled once. The speed-up is that of decoding, with a chain of `--budget`
drafts, taking turns with plain decoding. A contestant is a list of the kind's options.
"""

import argparse
import json

from draftloop.bench.interleave import Case, run_interleaved
from draftloop.bench.local import Local
from draftloop.bench.rows import summarise
from draftloop.chat.prompt import encode_chat
from draftloop.data.prompts import Prompt, read_prompts
from draftloop.drafters.training_free.sparse import Sparse
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.models.source import Source
from draftloop.models.target import Target


def long_prompts(source: Source, path: str, context: int, count: int) -> list[list[int]]:
    texts = [x.messages[0]["content"] for x in read_prompts(path, count + context // 8)]
    shared = source.decode(source.encode("\n\n".join(texts[count:]), False)[:context])
    chats = ([{"role": "user", "content": f"{shared}\n\n{text}"}] for text in texts[:count])
    return [encode_chat(source, chat) for chat in chats]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--context", type=int, default=6000)
    parser.add_argument("--limit", type=int, default=4, help="requests")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--budget", type=int, default=4)
    parser.add_argument("--options", nargs="+", default=[""], help="best_pages=8,recent_pages=4")
    args = parser.parse_args()
    config = EngineConfig(budget=args.budget, branches=1)
    engine = Engine(target := Target(Source(args.target), config), config)
    field = {"plain": Local(engine, None, "shared")}
    for listed in args.options:
        options = Sparse.Config.checked(dict(x.split("=") for x in listed.split(",") if x))
        name = f"sparse:{listed}".rstrip(":")
        field[name] = Local(engine, Sparse(target, options), "shared")
    prompts = long_prompts(target.source, args.prompts, args.context, args.limit)
    sampling = Sampling(max_tokens=args.max_tokens, ignore_eos=True)
    cases = [Case(Prompt(origin=""), prompt, sampling) for prompt in prompts]
    for row in summarise(run_interleaved(field, cases))[1:]:
        found = {
            "name": row.name,
            "prompt_tokens": min(map(len, prompts)),
            "tokens_per_step": round(row.tokens_per_step or 1, 2),
            "acceptance_by_position": [round(x, 2) for x in row.acceptance_by_position],
            "speedup": round(row.speedup, 2),
            "drafting_share": round(row.step_shares["drafting"], 2),
            "identical": row.identical,
        }
        print(json.dumps(found))


if __name__ == "__main__":
    main()
