"""The demo: a whole run on scikit-learn's digits, or on made-up hospital stays."""
