"""A bucket on S3, or on a store that speaks its protocol."""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftloop.errors import UserError, import_extra

# No metadata address is asked for credentials, unless the user sets this to false.
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_CLIENT = {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}


def in_bucket(path: object) -> bool:
    """Whether it is a `UPath` in a bucket, which only behaves as a local `Path` does."""
    return not isinstance(path, Path)


def path(uri: str, endpoint: str | None, setting: str = "storage.uri") -> Path:
    os.environ.setdefault(_NO_METADATA, "true")
    import_extra("s3fs", "s3", setting)
    options = {"endpoint_url": endpoint, "use_listings_cache": False, "config_kwargs": _CLIENT}
    return import_extra("upath", "s3", setting).UPath(uri, **options)


def call(method: str, place: Any, **arguments: Any) -> dict[str, Any]:
    name, _, key = place.path.partition("/")
    return place.fs.call_s3(method, Bucket=name, Key=key, **arguments)


def put_if(place: Path, tag: str | None, body: bytes, **metadata: str) -> str | None:
    """Write only over the content with that ETag, or with None, only where there is none.

    Returns the new ETag, or None if the condition did not hold.
    """
    condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
    try:
        return str(call("put_object", place, Body=body, Metadata=metadata, **condition)["ETag"])
    except OSError as error:
        reply = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
        if reply.get("HTTPStatusCode") in (409, 412):
            return None
        raise


def delete(place: Path) -> None:
    """Delete one object, or raise. s3fs deletes in bulk, and ignores the keys that are refused.

    In a versioned bucket, a request that names no version would only hide the object.
    """
    version = call("head_object", place).get("VersionId", "null")
    call("delete_object", place, **({} if version == "null" else {"VersionId": version}))


def delete_under(folder: Any) -> None:
    """Delete every object under a prefix, and raise if the store has kept any."""
    with suppress(FileNotFoundError):
        folder.fs.rm(folder.path, recursive=True)
    for kept in folder.fs.find(folder.path):  # on its own, a key's refusal is raised
        call("delete_object", folder / kept.removeprefix(folder.path).lstrip("/"))


def check(root: Any) -> None:
    probe = root / f".probe-{uuid.uuid4().hex}"
    try:
        name, _, key = probe.path.partition("/")
        probe.fs.call_s3("list_objects_v2", Bucket=name, Prefix=key)  # a write may create a bucket
        call("put_object", probe, Body=b"first")
        obeyed = not (put_if(probe, None, b"second") or put_if(probe, '"0"', b"third"))
        call("delete_object", probe)
    except Exception as error:
        raise refusal(error, "storage.uri", root) from None
    if not obeyed:
        raise UserError(
            "storage.endpoint: this store ignores If-Match or If-None-Match on writes, and locks "
            "need both."
        )


def refusal(error: Exception, setting: str, place: Path) -> UserError:
    """Explain a bucket's error. The store's own message is left out, since it can quote a key."""
    from botocore import exceptions

    keys = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return UserError(
            f"{setting}: there are no credentials. Set {keys}, or for an instance's own role, "
            f"{_NO_METADATA}=false."
        )
    if isinstance(error, PermissionError):
        return UserError(f"{setting}: access to {place} is refused. Check {keys}.")
    if isinstance(error, FileNotFoundError):
        return UserError(f"{setting}: the bucket of {place} does not exist.")
    return UserError(f"storage.endpoint: cannot reach {place} ({type(error).__name__}).")
