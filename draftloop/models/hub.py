"""Downloads from the Hugging Face hub, with errors that keep their cause."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from draftloop.errors import UserError

SETTINGS = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """The folder that `name` is, or None if it is left to the hub."""
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"{name} is a file. Name the folder that holds the model's config.json.")
    if not path.is_dir():
        return None
    if revision:
        raise UserError(f"{name} is a folder, which has no revisions. Leave out --revision.")
    return path.resolve()


def resolve_revision(name: str, revision: str | None = None) -> str | None:
    """The commit that a branch or tag is at now, or None for a folder. It fetches no weights."""
    return None if local_folder(name, revision) else _commit(name, revision)


def download(
    name: str, patterns: list[str], revision: str | None = None, *, progress: bool = False
) -> Path:
    """The cache's folder for that revision, which is named for its commit."""
    commit, bars = _commit(name, revision), None if progress and sys.stderr.isatty() else _NoBar
    with _explained(name, revision):
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=patterns, revision=commit, tqdm_class=bars
            )
        )


def _commit(name: str, revision: str | None) -> str:
    """The commit that config.json came from, as in transformers. A mirror may name another."""
    with _explained(name, revision):
        options: dict[str, Any] = {"revision": revision or None, "tqdm_class": _NoBar}
        return Path(huggingface_hub.hf_hub_download(name, "config.json", **options)).parent.name


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client lets errors of its HTTP library through
        raise UserError(f"{name}: {_explain(error, revision)}") from error


def list_files(name: str, snapshot: Path) -> list[str]:
    """Every file of the commit that `download` gave, whether it was fetched or not."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:  # offline, in a cache that another tool filled
        return [file.name for file in snapshot.iterdir()]
    return [file.path for file in tree]


def _explain(error: BaseException, revision: str | None) -> str:
    """Why a download failed. The client reports many faults as "not in the cache"."""
    for cause in _causes(error):
        match cause:
            case errors.GatedRepoError():
                return f"this model is gated. Get access on its hub page, then {_LOG_IN}."
            case errors.RevisionNotFoundError():
                return f"the hub has no revision '{revision or 'main'}' of it. Check --revision."
            case errors.RepositoryNotFoundError():
                return f"not a folder, and not found on the hub. If it is private, {_LOG_IN}."
            case errors.RemoteEntryNotFoundError():
                return f"a file of this model is missing on the hub ({_said(cause)})."
            case errors.HFValidationError():
                return "not a folder, and not a hub name such as owner/model."
            case errors.HfHubHTTPError() if cause.response.status_code in (401, 403):
                return f"the hub refused access ({_said(cause)}). With a valid token, {_LOG_IN}."
            case errors.HfHubHTTPError():
                return f"the hub answered with an error ({_said(cause)})."
            case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
                return (
                    f"cannot write to the hub cache, {constants.HF_HUB_CACHE} ({cause.strerror})."
                    " Make room there, or set HF_HOME to another place."
                )
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return f"the download failed ({_said(error)})."
    if isinstance(error, errors.IncompleteSnapshotError):
        return _said(error) + "."
    absent = f"not a folder, and {f'its revision {revision} is ' if revision else ''}not cached"
    if constants.HF_HUB_OFFLINE:
        return f"{absent}. HF_HUB_OFFLINE is set: unset it to download the model."
    return f"{absent}. The hub cannot be reached ({_said(error.__cause__ or error)})."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _said(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})
