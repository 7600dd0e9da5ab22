"""Makes, reads and obeys envbuild.lock, which names every file of every cell by its sha256."""
