"""Messages to token ids, and a reply's text to a message."""
