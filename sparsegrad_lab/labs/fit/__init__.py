"""`FitLab`: will this model train in this much RAM, and if not, what would make it?"""
