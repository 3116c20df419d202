"""What each feature costs, beside a small new key and beside the least that its work needs."""
