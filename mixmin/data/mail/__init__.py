"""Mail: from files to messages, and from a message to the words of its sender."""
