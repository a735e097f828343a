"""Which S_min, S_max and zeta should I use?"""
