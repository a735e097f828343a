"""Only here for the lessons that users copied from release 0.1.0. The labs are in `labs`."""
