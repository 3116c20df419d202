"""What operators use: health, metrics, keys and the console."""
