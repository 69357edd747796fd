"""A ready model from any source."""

from .transformers.pretrained import from_pretrained as from_pretrained
