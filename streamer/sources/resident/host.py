"""A model in a daemon's host memory."""

from streamer.devices.memory import Bytes, map_private
from streamer.sources.local import FileSource


class HostResident(FileSource):
    """Loads to a GPU read it as a file, since pinning its mapping would copy every page."""

    def __init__(self, fd: int, name: str, lease: object = None) -> None:
        super().__init__(fd, name)
        self._lease = lease

    def map(self) -> Bytes:
        return map_private(self.fd, self.size, self._lease)

    def release(self) -> None:
        """Let go of the lease, which then lasts only for as long as the mappings do."""
        self._lease = None
