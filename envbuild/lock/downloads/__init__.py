"""Downloads the files that a lock names, and keeps them in the cache."""
