"""Tell an MLflow outage from a refusal, and wait for the outage to pass."""

import logging
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from draftloop.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 3600.0  # seconds
PAUSE = 5.0  # between two tries
SLOW = 20.0  # after which a call that has not returned is mentioned


def is_outage(error: BaseException | None) -> bool:
    """Whether the same call may succeed later, judging by the error and its causes."""
    import requests
    from mlflow.exceptions import MlflowException

    if isinstance(error, MlflowException):
        # While a server is away, the proxy in front of it may know no such address.
        return _temporary(error.get_http_status_code()) or error.error_code == "ENDPOINT_NOT_FOUND"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return _temporary(error.response.status_code)
    if isinstance(error, requests.RequestException | ConnectionError | TimeoutError):
        return True
    return error is not None and is_outage(error.__cause__)


def _temporary(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def reason(error: BaseException) -> str:
    """The error's first line, without any login that it quotes."""
    return re.sub(r"://[^/@\s]*@", "://", str(error).partition("\n")[0]) or repr(error)


def patiently(task: str, call: Callable[..., T], *arguments: Any) -> T:
    """Retry `call(*arguments)` while MLflow is down. The call must be safe to repeat."""
    deadline, announced = time.monotonic() + PATIENCE, threading.Event()

    def announce(cause: str) -> None:
        if not announced.is_set():
            announced.set()
            log.warning("%s waits for MLflow, for up to an hour (%s).", task, cause)

    slow = threading.Timer(SLOW, announce, ["it is slow to answer"])
    slow.daemon = True
    slow.start()
    try:
        while True:
            try:
                return call(*arguments)
            except Exception as error:
                if not is_outage(error):
                    raise
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"{task} gave up, since MLflow has been away for an hour "
                        f"({reason(error)}). Run the command again once it is back."
                    ) from None
                announce(reason(error))
            time.sleep(PAUSE)
    finally:
        slow.cancel()
