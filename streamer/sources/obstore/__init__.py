"""Google Cloud Storage and Azure Blob Storage, through obstore.

`gcs` and `azure` turn each cloud's variables into a `Setup`, `store` makes the calls, and `source`
reads objects with them.
"""
