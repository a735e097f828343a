"""The files that the launcher writes: `lessons` as they are, or an nbgrader `course` of them."""
