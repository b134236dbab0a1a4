import os

import draftloop  # noqa: F401  (it sets up OpenMP, which must precede the import of torch)

# Triton picks its interpreter when it is imported, which torch may do at any time.
os.environ.setdefault("TRITON_INTERPRET", "1")
