"""Serving resident models to other nodes, and taking them from other daemons.

A daemon works out a model's id and layout from the origin's own headers. It then asks a peer for
ranges of that peer's segment, which is right byte for byte, ties, strides and casts included,
provided that both the id and the layout are the same. The ETag covers both.
"""

import hashlib

ROUTE = "/peers/v1/{model_id}"
CHECKSUM = "Streamer-XXH3-128"
"""In a request, asks for the body's checksum. In the reply, gives it in hex."""


def etag_of(model_id: str, table: bytes) -> str:
    return f'"{model_id}-{hashlib.sha256(table).hexdigest()[:24]}"'
