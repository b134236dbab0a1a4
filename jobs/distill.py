"""Distill a drafter on a running Ray cluster of one node.

    ray job submit --working-dir . -- python jobs/distill.py \\
        --target HuggingFaceTB/SmolLM2-360M-Instruct --prompts /data/prompts.jsonl

A job runs in a temporary copy of the working directory, so give absolute paths.
"""

import argparse
import json
from dataclasses import asdict

import draftloop


def main() -> None:
    parser = argparse.ArgumentParser(description="Distill a drafter, and register it.")
    parser.add_argument("--target", help="a hub name or a folder")
    parser.add_argument("--prompts", help="a JSONL file or a hub dataset")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--route")
    parser.add_argument("--home")
    parser.add_argument("--config", action="append", default=[], help="a YAML file")
    try:
        result = draftloop.distill(**vars(parser.parse_args()))
    except draftloop.UserError as error:
        parser.exit(2, f"error: {error}\n")
    print(json.dumps(asdict(result)))


if __name__ == "__main__":
    main()
