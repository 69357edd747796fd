"""S3 and stores that speak its protocol. botocore addresses, signs and parses; we fetch.

Reads use botocore's parts without its client, which takes several times as long to make, and
several times as much CPU for each request. `settings` is what reads and writes share.
"""
