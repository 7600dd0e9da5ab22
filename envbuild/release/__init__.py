"""Handles images in a registry: stages them, publishes them with certificates, revokes them and chooses among them."""
