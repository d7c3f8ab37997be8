"""Objects in an S3 bucket, or on any server that speaks the same protocol."""
