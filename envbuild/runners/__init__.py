"""The places where the smoke suite can run, behind one interface."""
