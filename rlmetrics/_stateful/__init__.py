"""What lasts over time: one worker's state, its waiting calls, locks, saved states and files."""
