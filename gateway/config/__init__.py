"""The settings: their schema, where they come from, and the routes that they make."""
