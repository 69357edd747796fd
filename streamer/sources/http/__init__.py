"""HTTP and HTTPS, on which the S3 and Hub sources build."""
