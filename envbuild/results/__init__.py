"""The stored model of evidence: runs, cells, and the files that hold them."""
