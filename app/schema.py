"""The bodies of requests. Every layer of the daemon reads that of a load."""

import hashlib
import json
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Base64Bytes, BaseModel, ConfigDict, Field, SecretStr

from streamer.urls import redact, scheme_of, unsigned

Text = Annotated[str, Field(min_length=1, max_length=8192)]


def _usable_name(name: str) -> str:
    parts = name.split("/")
    if not name.isprintable() or {"", ".", ".."} & set(parts):
        raise ValueError("must be printable, with no empty, . or .. part between slashes")
    if len(parts) > 1 and parts[-1] in ("events", "model.safetensors"):
        raise ValueError("must not end like one of a model's own routes")
    return name


Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_usable_name)]


class Reach(NamedTuple):
    """The scoped token that a load is made for."""

    label: str
    sources: tuple[str, ...]
    """Prefixes, as for `--allow`. The load reads nothing else."""

    def private(self, name: str) -> str:
        """A name that no other token has."""
        return f"{name}@{self.label}"


class LoadRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    source: Text | Annotated[list[Text], Field(min_length=1)]
    name: Name | None = Field(None, description="A name for the model. Its id by default.")
    device: Text = Field("auto", description="auto, cpu, cuda, cuda:N or GPU-<uuid>")
    dtype: Text | None = None
    variant: Text | None = None
    include: list[Text] | None = None
    exclude: list[Text] | None = None
    verify: bool = False
    key: SecretStr | None = Field(None, strict=False, description="A passphrase.")
    key_base64: Base64Bytes | None = Field(None, strict=False, repr=False, description="A raw key.")
    read_timeout: float | None = Field(
        None, gt=0, le=3600, description="Seconds that one read of the source may stay silent."
    )
    retries: int | None = Field(None, ge=0, le=1000, description="Further attempts at a range.")
    pin: bool | None = Field(None, description="Never evict it. Left out, a name stays as it is.")
    refresh: bool = Field(False, description="Read the origin again, whatever is held or cached.")
    wait: bool = True
    version: int | None = Field(None, ge=1, description="Of a channel. The newest by default.")
    follow: bool = Field(False, description="Keep the name on the channel's newest version.")
    code: bool = Field(False, description="Keep the folder's Python files too. None is run.")
    _reach: Reach | None = None

    @property
    def reach(self) -> Reach | None:
        """No body can set it, and `model_copy` keeps it."""
        return self._reach

    def within(self, reach: Reach | None) -> Self:
        request = self.model_copy()
        request._reach = reach
        return request

    def name_for(self, model_id: str) -> str:
        return self.name or (self._reach.private(model_id) if self._reach else model_id)

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source

    @property
    def redacted(self) -> str | list[str]:
        source = self.source
        return redact(source) if isinstance(source, str) else [redact(name) for name in source]

    @property
    def summary(self) -> str:
        """The sources, in few enough words to list."""
        first, more = redact(self.sources[0])[:500], len(self.sources) - 1
        return f"{first} and {more} more" if more else first

    @property
    def origin(self) -> str:
        """Identifies the sources, unsigned queries included. A digest, as those may be secret."""
        plain = [unsigned(it) if scheme_of(it) in ("http", "https") else it for it in self.sources]
        return hashlib.sha256(json.dumps(plain).encode()).hexdigest()

    @property
    def options(self) -> dict[str, Any]:
        """What decides the weights besides the source, the version and the key."""
        fields = {"device", "dtype", "variant", "include", "exclude", "verify"}
        return self.model_dump(include=fields, exclude_defaults=True)

    @property
    def secret(self) -> str | bytes | None:
        return self.key_base64 if self.key is None else self.key.get_secret_value()


class RollbackRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: Name


class AliasRequest(RollbackRequest):
    target: Text = Field(description="A name or an id, whose weights and files the name is to get.")
