"""Views of a study: the terminal, JSON, an HTML page, a forum post, a spreadsheet and MLflow.

`sections` says what there is to say, once, as `blocks`; each view only lays the blocks out.
"""
