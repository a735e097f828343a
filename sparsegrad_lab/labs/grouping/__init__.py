"""Why group gradient products?"""
