"""What the labs have in common.

calls, script      a call of a recipe: run it, remember it, or write it out
workload, limits   a built-in model or yours, with its batch and loss
recipe, speeds, units   the pieces that several recipes and results use
shell, running, controls       the widgets
picture, still, saving         a picture in the browser, in a saved notebook and in a file
view, regions, style, charts   drawing it, and saying what lies where
"""
