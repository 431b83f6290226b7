"""The exceptions that users can cause."""


class LeadoutError(Exception):
    """Bad input. The message is one line that names the cause and the way out."""


class PromptTooLongError(LeadoutError):
    """The prompt leaves no room in the context."""
