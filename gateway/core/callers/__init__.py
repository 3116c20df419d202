"""Who sent a request, as far as a stored response is concerned."""
