"""What is the least work that fits a memory budget?"""
