"""The one exception that users can cause."""


class LeadoutError(Exception):
    """Bad input. The message is one line that names the cause and the way out."""
