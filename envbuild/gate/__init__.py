"""Tries releases that the matrix doesn't have: the gate for new ones, and the search for the first bad one."""
