"""The demo: a whole run on scikit-learn's digits."""
