"""Serving resident models to other nodes, and sharing their loads with other daemons.

A daemon works out a model's id and layout from the origin's own headers. It then asks peers for
ranges of their segments, which are right byte for byte, ties, strides and casts included, provided
that both the id and the layout are the same. The ETag covers both.

Read `swarm.py` first. It carries out what `schedule.py` decides.
"""

import hashlib

from pydantic import BaseModel, Field

ROUTE = "/peers/v1/{model_id}"
"""Serves ready models only. Released daemons know no other."""
SHARING_ROUTE = "/peers/v2/{model_id}"
CHECKSUM = "Streamer-XXH3-128"
"""In a request, asks for the body's checksum. In the reply, gives it in hex."""
PEER = "Streamer-Peer"
"""As JSON: a `Call` in a request, and a `Status` in the reply."""
AGE = "Streamer-Age"
"""How many seconds ago the origin was asked for the body."""


class Call(BaseModel):
    """What a daemon that loads a model says of itself, whenever it asks a peer."""

    instance: str = Field(max_length=64)
    port: int = Field(ge=0, le=65535)
    began: float = Field(allow_inf_nan=False)
    """As in `rendezvous.Loader`."""
    owning: bool
    age: float = Field(ge=0)
    """Seconds since it was asked for the model."""
    weak: bool
    """The source's version is only a time and a size."""
    lineage: str = Field(max_length=64)


def etag_of(model_id: str, table: bytes) -> str:
    return f'"{model_id}-{hashlib.sha256(table).hexdigest()[:24]}"'
