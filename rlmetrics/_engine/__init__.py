"""From trees to results. docs/architecture.md says how these modules work together."""
