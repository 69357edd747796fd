"""Where a load may read from."""


class Guard:
    """Asked before every file is opened and every request is sent. This one allows them all.

    A subclass refuses by raising a `SourceError`.
    """

    def check_path(self, path: str) -> None:
        """`path` is absolute, but its links and `..` are not yet resolved."""

    def check_opened(self, path: str, fd: int) -> None:
        """`path` led to `fd`, which is not yet read. A link may have moved since `check_path`."""

    def check_url(self, url: str, origin: str) -> None:
        """`url` is about to be fetched on behalf of the source `origin`, such as `s3://b/k`."""

    def check_redirect(self, url: str, origin: str) -> None:
        """A server sent the source `origin` on to `url`. `check_url` is asked as well."""

    def check_address(self, address: str, host: str) -> None:
        """`host` resolved to the IP `address`, and a connection is about to be made."""

    def check_memory(self, name: str, nbytes: int) -> None:
        """The file `name` is about to take some `nbytes` of host memory, besides its weights.

        Called by `Job.claim_memory`. A subclass makes room, or raises a `BudgetError`.
        """
