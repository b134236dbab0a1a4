import draftloop  # noqa: F401  (it sets up OpenMP, which must precede the import of torch)
