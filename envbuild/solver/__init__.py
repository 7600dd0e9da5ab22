"""Decides which combinations can work, why the others can't, and what would work instead. It uses no network.

`matrix` expands a matrix into requests, and `search` turns each request into a cell. For that, `options` lists the
candidates on each axis, and `judge` applies the rules of `stack_rules`, `machine_rules` and `recipe_rules` to them.
"""
