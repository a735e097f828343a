"""What does it cost to get each example's gradient?"""
