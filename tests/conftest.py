from hypothesis import HealthCheck, settings

# Scripts that tests start, and that doctest collection would otherwise import.
collect_ignore_glob = ["*_job.py", "jobs/*", "benchmarks/*"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
# For a longer hunt: pytest --hypothesis-profile=thorough
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
settings.load_profile("seeded")
