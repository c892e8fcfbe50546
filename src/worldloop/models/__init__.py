"""Models: messages in, a reply out."""
