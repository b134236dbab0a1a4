"""Which route a request belongs to, and whether it may be served at all."""

import hashlib
import hmac
import json
import os
import re
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from starlette.exceptions import HTTPException

from draftloop.config import DEFAULT_ROUTE, ROUTE_PATTERN, ApiKey, ServeConfig
from draftloop.data.traffic import user_key
from draftloop.drafters.base import Origin
from draftloop.errors import RequestError, UserError

HEADER = "X-Draftloop-Route"
VARIABLE = "DRAFTLOOP_API_KEY"


@dataclass(frozen=True)
class Client:
    route: str
    key: str | None = field(default=None, repr=False)

    def origin(
        self,
        store: bool,
        user: object,
        safety_identifier: object,
        salt: object,
        known: Container[str],
    ) -> Origin:
        """Where a request of this client's comes from, given its fields and the `known` routes."""

        def hashed(name: object) -> str | None:
            return None if name in (None, "") else user_key(str(name))

        scope = json.dumps([self.route, self.key, salt]).encode()
        return Origin(
            route=self.route,
            store=store,
            user=hashed(user),
            created=time.time(),
            safety_identifier=hashed(safety_identifier),
            cache_scope=hashlib.sha256(scope).hexdigest(),
            salted=salt is not None,
            known_route=self.route in known,
        )


def with_all_keys(config: ServeConfig) -> ServeConfig:
    """Add the keys of the variable and the key file. An empty one is an error, not an open door."""
    keys, path = list(config.keys), config.keys_file
    if (text := os.environ.get(VARIABLE)) is not None:
        keys += _parse(text, VARIABLE)
    if path is not None:
        try:
            keys += _parse(Path(path).expanduser().read_text("utf-8-sig"), path)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise UserError(f"{path}: cannot read the keys: {reason}.") from None
    return replace(config, keys=keys, keys_file=None)


def _parse(text: str, where: str) -> list[ApiKey]:
    """Parse a key per line, with an optional route after it. No error message quotes a line."""
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        if (words := line.split()) and not line.lstrip().startswith("#"):
            if not re.fullmatch(ROUTE_PATTERN, " ".join(words[1:]) or DEFAULT_ROUTE):
                raise UserError(f"{where}, line {number}: give a key, or a key and a route.")
            keys.append(ApiKey(key=words[0], route=words[1] if words[1:] else None))
    if not keys:
        raise UserError(f"{where}: it holds no key.")
    return keys


def key_of(headers: Mapping[str, str], keys: Sequence[ApiKey]) -> ApiKey | None:
    """The API key that a request presents, or None if the server has no keys. Raises 401."""
    if not keys:
        return None
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    # Anthropic's clients use the second header, and send both if both are configured.
    shown = [bearer] * (scheme.lower() == "bearer") + [headers.get("x-api-key", "")]
    digests = [_digest(x) for x in shown if x]  # of one length, so the time does not tell a key's
    matches = [key for x in digests for key in keys if hmac.compare_digest(_digest(key.key), x)]
    if not matches:
        raise HTTPException(401, "The API key is missing or wrong.", {"WWW-Authenticate": "Bearer"})
    return matches[0]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def client_of(headers: Mapping[str, str], keys: Sequence[ApiKey], default_route: str) -> Client:
    """A request's route and key. With keys set, the key alone picks the route."""
    if key := key_of(headers, keys):
        return Client(key.route or default_route, key.key)
    route = headers.get(HEADER, default_route)
    if not re.fullmatch(ROUTE_PATTERN, route):
        raise RequestError(f"{HEADER}: give up to 64 lower-case letters, digits, - and _.", HEADER)
    return Client(route)
