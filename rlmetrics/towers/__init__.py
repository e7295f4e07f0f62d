"""Reduce the results of several towers: `pure` by our rules, and `builder` by those of RLlib."""
