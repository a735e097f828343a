"""What does each example contribute?"""
