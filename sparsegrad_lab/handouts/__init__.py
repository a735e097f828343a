"""This package makes the files that the launcher writes, and marks homework.

Read `lessons` first, which gives the lessons as they are. `course` turns them into an nbgrader
course, with the files in `templates`. `marking` is what that course's settings add to nbgrader.
"""
