"""HTTP on both sides. It knows nothing of keys."""
