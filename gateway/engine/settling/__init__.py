"""Settles unknown keys without a person: by a fence in the API's database, or by looking the operation up."""
