"""The public functions. They need no scikit-learn, and keep nothing between calls."""
