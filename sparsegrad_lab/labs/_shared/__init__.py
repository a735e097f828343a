"""What the labs have in common, in the order in which to read it.

calls, script                  a call of a recipe: run it, remember it, or write it out
results                        what an experiment gives a lab
recipe                         the pieces that several recipes use
workload, limits               a built-in model or the user's, with its batch and its loss
shell, running, controls       the widgets
picture, still, saving         a picture in the browser, in a saved notebook and in a file
view, regions, style, charts   drawing it, and saying what lies where
"""
