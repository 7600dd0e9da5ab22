"""Runs the smoke suite as Kubernetes Jobs. No other package imports the Kubernetes client."""
