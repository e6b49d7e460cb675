"""Views of a study, and its mirror in MLflow."""
