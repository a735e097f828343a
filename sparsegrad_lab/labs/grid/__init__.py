"""Why did only the last tile learn, and when does tiling save memory?"""
