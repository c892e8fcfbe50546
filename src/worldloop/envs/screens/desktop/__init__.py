"""An X desktop with real applications, in the sandbox."""
