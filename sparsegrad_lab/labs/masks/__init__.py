"""What do S_min, S_max and zeta keep?"""
