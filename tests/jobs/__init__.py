"""Scripts that the tests run on real ranks, or kill."""
