"""When do blocks beat dense?"""
