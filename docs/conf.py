"""Sphinx's settings for `make docs`."""

project = "mixmin"
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme_options = {"description": "Differentially private training, helped by the right public data"}
html_show_copyright = False
