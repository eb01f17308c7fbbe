"""All that is private. Its names may change in any release."""
