"""The files that a user hands to an image or to a check, and those that are left out of a folder."""
