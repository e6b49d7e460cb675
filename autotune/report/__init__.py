"""Views of a study: the terminal, JSON, an HTML page, a forum post, a spreadsheet and MLflow.

The views format what `analysis` concludes, and estimate nothing themselves. `review` gives them access to it.
`verdict` and `sections` write the text once, as `blocks`, and each view lays those blocks out.
"""
