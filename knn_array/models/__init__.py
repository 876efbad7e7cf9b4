"""A fitted model and its predictions, shared by the functions and the estimators."""
