"""The model's own program: its forward is recorded, rewritten into fused operations, and replayed."""
