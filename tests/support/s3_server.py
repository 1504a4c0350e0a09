"""moto's S3 server on loopback, with faults that a test or scripts/chaos can turn on."""

import contextlib
import io
import logging
import os
import re
import socket
import threading
import time
from typing import NamedTuple
from urllib.parse import parse_qs

BUCKET, KEY, SECRET = "bucket", "dummy-key", "dummy-secret"
NO_LOOKUPS = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
_STATUSES = {
    "503": ("503 Slow Down", "SlowDown"),
    "429": ("429 Too Many Requests", "TooManyRequests"),
    "409": ("409 Conflict", "ConditionalRequestConflict"),
    "501": ("501 Not Implemented", "NotImplemented"),
    "403": ("403 Forbidden", "InvalidAccessKeyId"),
    "404": ("404 Not Found", "NoSuchUpload"),
    "412": ("412 Precondition Failed", "PreconditionFailed"),
}


class Request(NamedTuple):
    method: str
    key: str
    query: str
    size: int
    """Of its body, or of the range that it asks for."""


class Store:
    """`fault` gets each `Request`, and returns None or one of these:

    - "503", "429" or "409": the server refuses it.
    - "no-md5": it is refused if it has a Content-MD5.
    - "drop": the connection closes, and the request has no effect.
    - "drop-answer": the connection closes after the request has had its effect.
    - "stall": there is no answer for `stall_s`. Then the request has its effect.
    - "unconditional": its If-Match is ignored.
    - "unquoted": its If-Match, or that of a copy's source, fails if the ETag has quotes.
    - "412": its If-Match fails.
    """

    _lock = threading.Lock()
    """All of a process's servers have the same objects."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.fault, self.stall_s, self.requests = lambda request: None, 5.0, []
        self._app = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._server.port}"
        self.environment = {**NO_LOOKUPS, "AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
        with self._lock:
            self._app.test_client().put(f"/{BUCKET}")

    def close(self):
        self._server.shutdown()

    # These pass by the faults, and use nothing of dtrainer's.

    def objects(self, prefix):
        """Return the contents of each object in a folder, by its key there."""
        with self._lock:
            keys = self._backend().buckets[BUCKET].keys
            return {key.removeprefix(f"{prefix}/"): keys[key].value for key in keys if key.startswith(f"{prefix}/")}

    def unfinished_uploads(self, prefix):
        with self._lock:
            uploads = self._backend().buckets[BUCKET].multiparts.values()
            return [upload.key_name for upload in uploads if upload.key_name.startswith(f"{prefix}/")]

    def get(self, key):
        with self._lock:
            found = self._backend().get_object(BUCKET, key)
            return found and found.value

    def put(self, key, data):
        with self._lock:
            self._backend().put_object(BUCKET, key, data)

    def delete(self, key):
        with self._lock:
            self._backend().delete_object(BUCKET, key)

    def _backend(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def _answer(self, environ, start_response):
        size = int(environ.get("CONTENT_LENGTH") or 0)
        body = environ["wsgi.input"].read(size)
        environ["wsgi.input"] = io.BytesIO(body)
        key = environ["PATH_INFO"].removeprefix(f"/{BUCKET}").lstrip("/")
        first, last = map(int, re.findall(r"\d+", environ.get("HTTP_RANGE", "1-0")))
        asked = last + 1 - first
        self.requests.append(request := Request(environ["REQUEST_METHOD"], key, environ["QUERY_STRING"], size or asked))
        is_known = f"Credential={KEY}/" in environ.get("HTTP_AUTHORIZATION", "")
        fault = "drop" if len(body) < size else self.fault(request) if is_known else "403"
        if fault == "no-md5" and "HTTP_CONTENT_MD5" in environ:
            fault = "501"
        if fault == "unconditional":
            environ.pop("HTTP_IF_MATCH", None)
        if fault in ("unquoted", "412"):
            header = "HTTP_X_AMZ_COPY_SOURCE_IF_MATCH" if "HTTP_X_AMZ_COPY_SOURCE" in environ else "HTTP_IF_MATCH"
            etag = environ.get(header)
            fault = "412" if etag and (fault == "412" or '"' in etag) else None
            if etag:
                environ[header] = f'"{etag}"'
        if fault in ("drop", "drop-answer"):
            with contextlib.suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        if fault in ("drop", *_STATUSES):
            return _refuse(fault, start_response)
        time.sleep(self.stall_s * (fault == "stall"))
        with self._lock:  # moto checks a condition and then writes, which S3 does in one step.
            upload_ids = set(parse_qs(request.query).get("uploadId", ()))
            if upload_ids - self._backend().buckets[BUCKET].multiparts.keys():  # moto would crash.
                return _refuse("404", start_response)
            return list(self._app(environ, start_response))


def _refuse(fault, start_response):
    status, code = _STATUSES.get(fault, _STATUSES["503"])
    start_response(status, [("Content-Type", "application/xml")])
    return [f"<Error><Code>{code}</Code><Message>Refused for {KEY}</Message></Error>".encode()]
