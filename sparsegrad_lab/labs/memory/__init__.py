"""What does a training step keep, and when is the peak?"""
