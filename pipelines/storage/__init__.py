"""Files on local disk or S3: reading, atomic writing, listing and output directories."""
