"""What operators use: health, metrics, keys and the status page."""
