"""Files on a mounted file system.

`source` opens and reads them, and `direct` does so past the page cache. `stamps` tells whether one
was written meanwhile, from what `kernel` and `watching` learn from Linux.
"""

from .source import BrokenLinkError, FileSource, LocalLocation, adopt_file, list_folder

__all__ = ["BrokenLinkError", "FileSource", "LocalLocation", "adopt_file", "list_folder"]
