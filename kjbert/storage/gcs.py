"""Connects to Google Cloud Storage, and turns its failures into messages for the user."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

from kjbert import extras
from kjbert.errors import InputError, RunError
from kjbert.storage.disk import full_disk_reason

SCHEME = "gs://"
_SIGN_IN = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "service account's key file."
)


@contextlib.contextmanager
def client(url: str, action: str) -> Iterator[Any]:
    """Yield gcsfs's file system. `action` is the verb for error messages, as in "Cannot read URL".

    A missing object raises FileNotFoundError; every other failure an InputError or a RunError.
    """
    bucket = SCHEME + split(url)[0]
    extras.require("gcsfs", "gcs", f"The path {url}")
    filesystem = None
    try:
        filesystem = _connect(os.environ.get("STORAGE_EMULATOR_HOST") or "default")
        yield filesystem
    except FileNotFoundError:
        if action not in ("write", "list"):  # These two need no object to be there.
            raise
        raise InputError(
            f"Cannot use {url}: the bucket {bucket} does not exist. Check its spelling, or create "
            f"it with `gcloud storage buckets create {bucket}`."
        ) from None
    except Exception as error:
        if isinstance(error, MemoryError) or (action == "read" and full_disk_reason(error)):
            raise
        failed = "sign in for" if filesystem is None else action
        raise _translate_error(error, url, failed) from error


def split(url: str) -> tuple[str, str]:
    """Return the bucket name and the object name of a gs:// URL."""
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    if not bucket:
        raise InputError(f"{url} names no bucket. Write it as gs://BUCKET/PATH.")
    return bucket, key.rstrip("/")


@functools.cache
def _connect(host: str) -> Any:
    """Sign in as the user, or go anonymously to an emulator."""
    # The first stops a probe of the cloud's metadata address, the second a slow import of gRPC.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    if "GCSFS_DEBUG" not in os.environ:
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each error it raises.
    import gcsfs.core

    # Left to choose, gcsfs would go on anonymously when it finds no credentials.
    token = "google_default" if host == "default" else "anon"
    return gcsfs.core.GCSFileSystem(token=token, use_listings_cache=False, skip_instance_cache=True)


def _translate_error(error: Exception, url: str, action: str) -> Exception:
    from google.auth import exceptions as auth

    reason = " ".join(str(error).split()) or type(error).__name__
    prefix = f"Cannot {action} {url}"
    if isinstance(error, auth.DefaultCredentialsError):
        return InputError(f"{prefix}: no usable Google Cloud credentials were found. {_SIGN_IN}")
    if isinstance(error, auth.RefreshError) or getattr(error, "code", None) == 401:
        return InputError(f"{prefix}: the credentials were refused ({reason}). {_SIGN_IN}")
    if reason.startswith("Forbidden") and "quota" in reason.lower():
        return RunError(f"{prefix}: {reason}. Raise the quota, then run the same command again.")
    if reason.startswith("Forbidden"):
        role = "objectViewer" if action in ("read", "list") else "objectUser"
        return InputError(
            f"{prefix}: permission denied ({reason}). Your account needs the role "
            f"roles/storage.{role} on the bucket."
        )
    if isinstance(error, ValueError) or getattr(error, "code", None) == 400:
        return InputError(f"{prefix}: {reason}. Check the path and the bucket's settings.")
    return RunError(f"{prefix}: {reason}. Check the network, then run the same command again.")
