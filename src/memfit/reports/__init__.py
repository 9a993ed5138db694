"""Each result becomes a view (`view.py`), which is rendered for the terminal or as HTML. `render.py` is the way in."""
