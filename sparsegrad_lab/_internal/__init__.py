"""What the topics share. No name in here is public."""
