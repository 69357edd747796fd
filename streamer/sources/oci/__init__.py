"""Models in OCI registries, read by ranges with no pull.

`names`, `manifest`, `tar` and `tree` only parse. `registry` and `credentials` make the requests,
`layers` reads files out of blobs, and `source` is the location.
"""
