"""The AWS configuration, for reading and for writing."""

import base64
import hashlib
import os
from contextlib import suppress

import botocore.session

from streamer.errors import OptionError
from streamer.sources.variables import is_on

CUSTOMER_KEY = "AWS_SSE_CUSTOMER_KEY_BASE64"


class Settings:
    """botocore's own settings, and those that it has no variable for. It sends no request."""

    def __init__(self) -> None:
        self.session = botocore.session.get_session()
        configured = self.session.get_config_variable
        self.region: str | None = os.environ.get("AWS_REGION") or configured("region")
        self.unsigned = is_on("AWS_NO_SIGN_REQUEST")
        payer = os.environ.get("AWS_REQUEST_PAYER", "")
        self.requester_pays = payer.lower() == "requester" or is_on("AWS_REQUEST_PAYER")
        self.ca_bundle: str | None = configured("ca_bundle")
        """`None` leaves it to OpenSSL, which follows `SSL_CERT_FILE`."""
        if not (self.ca_bundle or os.environ.get("SSL_CERT_FILE")):
            self.ca_bundle = os.environ.get("REQUESTS_CA_BUNDLE") or None


def customer_key(url: str) -> tuple[str, str] | None:
    """The SSE-C key to send to `url`, and its MD5, both in base64."""
    if not (text := os.environ.get(CUSTOMER_KEY, "").strip()):
        return None
    key = b""
    with suppress(ValueError):
        key = base64.b64decode(text, validate=True)
    if len(key) != 32:
        raise OptionError(f"{CUSTOMER_KEY} must be 32 bytes in base64; check it")
    if not url.startswith("https://"):
        raise OptionError(f"{CUSTOMER_KEY} is never sent in the clear; use an https:// endpoint")
    return text, base64.b64encode(hashlib.md5(key, usedforsecurity=False).digest()).decode()
