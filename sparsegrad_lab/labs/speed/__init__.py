"""When is a sparse backward pass really faster?"""
