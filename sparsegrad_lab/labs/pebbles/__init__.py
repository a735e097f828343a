"""The pebble game: the learner makes a schedule's moves."""
