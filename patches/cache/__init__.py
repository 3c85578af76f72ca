"""`PagedCache`. No code outside this package touches its state."""
