"""The patched `generate`, from its arguments to its result."""
