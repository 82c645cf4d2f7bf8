"""The one way in which mixmin says no on privacy grounds."""


class PrivacyRefusal(Exception):
    """Going on would break the guarantee or spend budget that the user did not ask to spend."""
