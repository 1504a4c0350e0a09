"""Requests to a bucket. Each is tried several times, takes a bounded time, and fails with an `OSError`."""

from __future__ import annotations

import base64
import concurrent.futures
import copy
import errno
import functools
import hashlib
import importlib.util
import os
import random
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from dtrainer.errors import StoreError, UsageError
from dtrainer.intervals import parse_seconds
from dtrainer.storage.url import Url

T = TypeVar("T")

REQUESTS_AT_ONCE = 16
"""For one file. A connection to S3 carries about 90 MB/s."""
_RETRY_DELAYS = (1 / 60, 1 / 30, 1 / 15, 2 / 15)
_MORE_DELAYS_IF_BUSY = (4 / 15,) * 6
_TIMEOUT = 1 / 3
_LONGEST_REQUEST = 20
"""These four are in units of the lease, which botocore's own retries could not follow. The last is for a server that
answers a few bytes at a time."""
_DIRECTORY_BUCKET_SUFFIX = "--x-s3"
_HEARTBEAT_PERIOD_S = 0.25
_PASSING_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted")
_CHECK_KEYS = "Check the credentials, and that they may list the bucket, and read, write and delete in this folder"


def lease_s() -> float:
    """Return how long a job that has stopped renewing its claim still owns a folder. All waits are parts of it."""
    return parse_seconds("DTRAINER_LEASE", os.environ.get("DTRAINER_LEASE", "30 s"))


def require_boto3() -> None:
    if importlib.util.find_spec("boto3") is None:
        raise UsageError(
            "An s3:// URL needs the package boto3, which is not installed. "
            "Install dtrainer's s3 extra: in its source folder, run pip install '.[s3]'."
        )


class ConditionError(OSError):
    """The object is not as the request's `IfMatch` or `IfNoneMatch` says."""


class UploadConflictError(StoreError):
    """The store has given up a multipart upload because of another request. Its parts must be sent again."""


class _BusyError(StoreError):
    """The store asks for fewer requests."""


class Head(NamedTuple):
    size: int
    etag: str
    metadata: dict[str, str]


class Bucket:
    """One folder of a bucket. Keys are relative to it.

    Requests run on threads of their own. The thread that waits for one calls `heartbeat`, and Ctrl-C interrupts it.
    """

    def __init__(self, url: Url, heartbeat: Callable[[], None]) -> None:
        self.url, self.heartbeat, self._lease_s = url, heartbeat, lease_s()
        self._client = functools.cache(functools.partial(_make_client, _TIMEOUT * self._lease_s))
        self._is_silent = threading.Event()
        """All tries of a request have timed out. Until an answer comes, each gets one, so that waits do not add up."""
        self._unquoted_methods: set[str] = set()
        """The methods for which the store takes an ETag only without its quotes."""

    @property
    def is_directory_bucket(self) -> bool:
        """Amazon's directory buckets take no MD5."""
        return self.url.bucket.endswith(_DIRECTORY_BUCKET_SUFFIX)

    def at(self, url: Url) -> Bucket:
        """Return another folder of this bucket, with the same connections."""
        other = copy.copy(self)
        other.url = url
        return other

    def without_heartbeat(self) -> Bucket:
        """For a thread that always runs. Its heartbeats would hide a stalled training."""
        other = self.at(self.url)
        other.heartbeat = lambda: None
        return other

    def head(self, key: str) -> Head | None:
        try:
            found = self.request("head_object", key)
        except FileNotFoundError:
            return None
        return Head(found["ContentLength"], found["ETag"], found.get("Metadata", {}))

    def get(self, key: str) -> tuple[bytes, str]:
        """Return the object's contents and its ETag."""
        found = self.request("get_object", key)
        return found["Body"], found["ETag"]

    def put(self, key: str, data: bytes, **options: Any) -> str:
        """Return the new ETag."""
        return self.request("put_object", key, Body=data, **options)["ETag"]

    def delete(self, key: str, **options: Any) -> None:
        with suppress(FileNotFoundError):
            self.request("delete_object", key, **options)

    def list(self, folder: str, is_deep: bool = False) -> dict[str, int | None]:
        """Return the size of each object in a subfolder, by its name there. Unless `is_deep`, a subfolder has None."""
        prefix = f"{(self.url / folder).key}/".lstrip("/")
        options = {"Prefix": prefix} if is_deep else {"Prefix": prefix, "Delimiter": "/"}
        found: dict[str, int | None] = {}
        while True:
            page = self.request("list_objects_v2", None, **options)
            found |= {each["Key"].removeprefix(prefix): each["Size"] for each in page.get("Contents", ())}
            found |= {each["Prefix"].removeprefix(prefix)[:-1]: None for each in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                # Some tools mark a folder with an empty object.
                return {name: size for name, size in found.items() if name and not name.endswith("/")}
            if page.get("NextContinuationToken") in (None, options.get("ContinuationToken")):
                problem = f"The store of {self.url} does not continue a long listing"
                raise StoreError(errno.EIO, problem, "Check that the store supports ListObjectsV2")
            options["ContinuationToken"] = page["NextContinuationToken"]

    def unfinished_uploads(self) -> dict[str, str]:
        """Return the key of each of up to 1,000 multipart uploads, by its id."""
        prefix = f"{self.url.key}/".lstrip("/")
        uploads = self.request("list_multipart_uploads", None, Prefix=prefix).get("Uploads", ())
        return {each["UploadId"]: each["Key"].removeprefix(prefix) for each in uploads}

    def copy(self, key: str, new_key: str, **options: Any) -> None:
        source = {"Bucket": self.url.bucket, "Key": (self.url / key).key}
        self.request("copy", new_key, CopySource=source, ExtraArgs=options)

    def move(self, key: str, new_key: str, etag: str) -> None:
        self.copy(key, new_key, CopySourceIfMatch=etag)
        self.delete(key, IfMatch=etag)

    def request(self, method: str, key: str | None, **options: Any) -> Any:
        return self.wait(self.start(method, key, **options))

    def start(self, method: str, key: str | None, **options: Any) -> concurrent.futures.Future[Any]:
        """Start a method of boto3's client. Pass the result to `wait`."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(self._try_several_times(method, key, options))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="dtrainer-request", daemon=True).start()
        return future

    def wait(self, future: concurrent.futures.Future[T]) -> T:
        end_s = time.monotonic() + _LONGEST_REQUEST * self._lease_s
        while not concurrent.futures.wait([future], _HEARTBEAT_PERIOD_S).done:
            self.heartbeat()
            if time.monotonic() > end_s:
                raise StoreError(errno.ETIMEDOUT, f"The store of {self.url} is too slow", "Check the connection to it")
        self.heartbeat()
        return future.result()

    def _try_several_times(self, method: str, key: str | None, options: dict[str, Any]) -> Any:
        options = {"Bucket": self.url.bucket, **({} if key is None else {"Key": (self.url / key).key}), **options}
        if "Body" in options:
            options |= self._checksum_of(options["Body"])
        start_s, tries = time.monotonic(), 0
        while True:
            try:
                response = self._try_with_new_keys(method, options)
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    self._is_silent.clear()
                    raise
                is_busy = isinstance(error, _BusyError)
                delays = (_RETRY_DELAYS + _MORE_DELAYS_IF_BUSY * is_busy)[tries:]
                tries += 1
                if not delays and time.monotonic() - start_s > len(_RETRY_DELAYS) * _TIMEOUT * self._lease_s:
                    self._is_silent.set()
                if not delays or self._is_silent.is_set():
                    raise
                # R2 allows one write a second to a key, so the first few busy answers get no warning.
                if not is_busy or tries > 3:
                    warnings.warn(f"{error}. Trying again.", stacklevel=1)  # Python shows each text once.
                # The ranks' own generators have the same seed, and they must not all come back at once.
                time.sleep(delays[0] * self._lease_s * random.SystemRandom().uniform(0.5, 1.5))
            else:
                self._is_silent.clear()
                return response

    def _checksum_of(self, body: bytes | bytearray) -> dict[str, str]:
        """Return the option with which the store refuses a body unless it arrives unchanged."""
        if self.is_directory_bucket:
            return {"ChecksumCRC32": base64.b64encode(zlib.crc32(body).to_bytes(4, "big")).decode()}
        return {"ContentMD5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}

    def _try_with_new_keys(self, method: str, options: dict[str, Any]) -> Any:
        """boto3 reads keys from a file or the environment only once, and session keys are replaced every few hours."""
        try:
            return self._try_with_etag(method, options)
        except StoreError as error:
            if error.errno != errno.EACCES:
                raise
        self._client.cache_clear()
        return self._try_with_etag(method, options)

    def _try_with_etag(self, method: str, options: dict[str, Any]) -> Any:
        """Some stores, such as versions of Ceph, answer 412 to the right ETag in a condition if that has its quotes."""
        if method == "copy":  # A large copy gets a condition from boto3, even if it has none from the caller.
            source = options["CopySource"]
            etag = options["ExtraArgs"].get("CopySourceIfMatch")
        elif "IfMatch" in options:
            source = {"Bucket": options["Bucket"], "Key": options["Key"]}
            etag = options["IfMatch"]
        else:
            return self._try(method, options)
        if method not in self._unquoted_methods:
            try:
                return self._try(method, options)
            except ConditionError:
                if etag and self._try("head_object", source)["ETag"] != etag:
                    raise
        response = self._try(method, options, strips_quotes=True)
        self._unquoted_methods.add(method)
        return response

    def _try(self, method: str, options: dict[str, Any], strips_quotes: bool = False) -> Any:
        import botocore.exceptions
        import urllib3.exceptions

        try:
            response = getattr(self._client(strips_quotes), method)(**options)
            return response | {"Body": response["Body"].read()} if method == "get_object" else response
        except botocore.exceptions.ClientError as error:
            raise self._explain_answer(method, error.response, options.get("Key", "")) from None
        except (botocore.exceptions.BotoCoreError, urllib3.exceptions.HTTPError, ValueError) as error:
            # Only the class is named, since the text may have the endpoint or a credential.
            name, kinds = type(error).__name__, botocore.exceptions
            passing = (
                kinds.ConnectionError,
                kinds.HTTPClientError,
                kinds.IncompleteReadError,
                urllib3.exceptions.HTTPError,
            )
            if isinstance(error, passing):
                problem = f"The store of {self.url} did not answer ({name})"
                raise StoreError(errno.EAGAIN, problem, "Check the endpoint and the connection to it") from None
            advice = "Check the settings of boto3, such as AWS_ACCESS_KEY_ID, AWS_PROFILE and AWS_ENDPOINT_URL"
            raise StoreError(errno.EINVAL, f"boto3 cannot make a request for {self.url} ({name})", advice) from None

    def _explain_answer(self, method: str, response: Any, key: str) -> OSError:
        status, code = response["ResponseMetadata"].get("HTTPStatusCode", 0), response.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            return StoreError(
                errno.ENODEV, f"The bucket {self.url.bucket} does not exist", "Create it, or correct the URL"
            )
        if status == 404:
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"s3://{self.url.bucket}/{key}")
        if status == 412:
            return ConditionError(errno.ESTALE, "The object has been changed", f"s3://{self.url.bucket}/{key}")
        problem = f"The store of {self.url} answered {status}" + (f" {code}" if code and code != str(status) else "")
        if status == 409 and method == "complete_multipart_upload":
            return UploadConflictError(errno.EBUSY, problem, "Check that nothing else writes to this folder")
        if status in (429, 503):
            return _BusyError(errno.EAGAIN, problem, "Check the store")
        if (status >= 500 and status != 501) or status == 408 or code in _PASSING_CODES:
            return StoreError(errno.EAGAIN, problem, "Check the store")
        if status in (400, 401, 403):
            return StoreError(errno.EACCES, problem, _CHECK_KEYS)
        return StoreError(errno.EIO, problem, "Check the endpoint and the region, and that the store is like S3")


def _make_client(timeout_s: float, strips_quotes: bool) -> Any:
    import boto3
    import botocore.config

    settings = botocore.config.Config(
        connect_timeout=timeout_s,
        read_timeout=timeout_s,
        max_pool_connections=2 * REQUESTS_AT_ONCE,
        retries={"total_max_attempts": 1},
        # Not every store knows boto3's newer checksums. Each upload has its MD5 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},  # The MD5 is signed, so a second hash would only take CPU time.
    )
    client = boto3.session.Session().client("s3", config=settings)
    if strips_quotes:
        client.meta.events.register("before-parameter-build.s3", _strip_quotes)
    return client


def _strip_quotes(params: dict[str, Any], **_: Any) -> None:
    for name in params.keys() & {"IfMatch", "CopySourceIfMatch"}:
        params[name] = params[name].strip('"')
