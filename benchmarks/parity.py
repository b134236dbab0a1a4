"""Is greedy output, with drafting on, what transformers in float32 would write?

    python benchmarks/parity.py --target MODEL --each 25 math.jsonl sql.jsonl code.jsonl chat.jsonl

Transformers reads each of our answers, and must choose our token at every position. That checks
the whole answer, also after a rounding tie, where a comparison of two texts would have to stop.
"""

import argparse
import json
import sys
from typing import Any

from draftloop.config import given, load_config
from draftloop.data.prompts import read_prompts
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.registry.resolve import open_target, resolve_drafter

# After draftloop, so that OpenMP is set up as it is in the product.
import torch  # isort: skip
from transformers import AutoModelForCausalLM  # isort: skip

TIE = 1e-3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--target", required=True)
    parser.add_argument("--home")
    parser.add_argument("--each", type=int, default=25, help="prompts from each file")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    config = load_config([], given({"target": args.target, "home": args.home, "engine.budget": 3}))
    target, route = open_target(config)
    engine, drafter = Engine(target, config.engine), resolve_drafter("champion", target, route)
    sampling = Sampling(max_tokens=args.max_tokens)
    prompts = [
        record.encode(target.source, args.max_tokens, engine.context)
        for file in args.files
        for record in read_prompts(file, args.each)
    ]
    requests = list(engine.run(engine.request(prompt, sampling, drafter) for prompt in prompts))

    theirs: Any = AutoModelForCausalLM.from_pretrained(target.source.folder, dtype=torch.float32)
    gaps = []  # per answer: the most by which transformers preferred another token
    for request in requests:
        size = len(request.answer)
        logits = theirs(torch.tensor([request.text[:-1]]), logits_to_keep=size).logits[0]
        gaps.append(float((logits.max(1).values - logits[range(size), request.answer]).max()))
    report = {
        "drafter": requests[0].speculation()["drafter"],
        "answers": len(gaps),
        "tokens": sum(len(request.answer) for request in requests),
        "accepted_drafts": sum(sum(request.accepted) for request in requests),
        "identical": sum(gap == 0 for gap in gaps),
        "with_a_tie": sum(0 < gap <= TIE for gap in gaps),
        "different": sum(gap > TIE for gap in gaps),
    }
    print(json.dumps(report, indent=2))
    sys.exit(max(gaps) > TIE)


if __name__ == "__main__":
    main()
