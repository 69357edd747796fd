"""Any store that fsspec knows, for the schemes that have no source of their own."""
