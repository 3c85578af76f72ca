"""The experiments of the PagedAttention paper (Kwon et al., SOSP 2023). See docs/internals/experiments.md."""
