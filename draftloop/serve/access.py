"""Which route a request belongs to, and whether it may be served at all."""

import hmac
import re
from collections.abc import Mapping

from starlette.exceptions import HTTPException

from draftloop.config import ROUTE_PATTERN, Config
from draftloop.errors import RequestError

HEADER = "X-Draftloop-Route"


def route_of(headers: Mapping[str, str], config: Config) -> str:
    """With keys set, the key alone decides: a route's caches and traces are its own."""
    if keys := config.serve.keys:
        scheme, _, shown = headers.get("authorization", "").partition(" ")
        matches = [key for key in keys if hmac.compare_digest(key.key.encode(), shown.encode())]
        if scheme.lower() != "bearer" or not matches:
            raise HTTPException(401, "The API key is missing or wrong.")
        return matches[0].route or config.route
    route = headers.get(HEADER, config.route)
    if not re.fullmatch(ROUTE_PATTERN, route):
        raise RequestError(f"{HEADER}: give up to 64 lower-case letters, digits, - and _.", HEADER)
    return route
