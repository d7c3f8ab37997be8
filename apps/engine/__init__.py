"""Everything that touches tenants' data. It is plain Python, and imports neither Django nor Celery."""

import os

# Arrow's allocator reads these when it is imported. Left alone it keeps freed memory, in huge pages, which
# adds 60 MB to each worker process.
os.environ.setdefault("MIMALLOC_ALLOW_THP", "0")
os.environ.setdefault("MIMALLOC_PURGE_DELAY", "0")
# Arrow imports NumPy, whose linear algebra is never used here, and would start a thread for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
