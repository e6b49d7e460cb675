"""Views of a study: the terminal, JSON, an HTML page, a forum post, a spreadsheet and MLflow.

`review` holds the figures. `verdict` and `sections` say what there is to say of them, once, as `blocks`;
each view only lays the blocks out.
"""
