"""Writing checkpoints. `saving` reads top to bottom; `converting` feeds it from another one."""

from .saving import save

__all__ = ["save"]
