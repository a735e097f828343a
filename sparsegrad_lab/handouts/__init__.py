"""The files that the launcher writes: `lessons` as they are, or an nbgrader `course` of them.

`marking` is what a course's settings add to nbgrader.
"""
