"""`draftloop check`, for a bare checkout."""

import argparse
import logging
import os
import sys

from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError


def main() -> int:
    parser = argparse.ArgumentParser("python -m draftloop.check", description=__doc__)
    parser.add_argument("--target", help="A hub name or a folder. A random model by default.")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda.")
    parser.add_argument("--json", action="store_true", help="Print one JSON value on stdout.")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    from draftloop.check.report import check_and_print
    from draftloop.models.source import Source
    from draftloop.models.target import Target

    config = EngineConfig(device=args.device)
    try:
        target = Target(Source(args.target), config) if args.target else None
        return check_and_print(config, target, None, args.json)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


sys.exit(main())
