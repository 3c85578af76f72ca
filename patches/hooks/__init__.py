"""Decodes on the kernels while the user's hooks and wrappers see what they see in stock."""
