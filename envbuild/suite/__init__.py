"""The host's side of the smoke suite: what to ask of an image, on which device and data, and how to grade it."""
