"""`checkpoint`, and what makes a replay equal to its forward pass."""
