"""Environments in which the agent uses a screen: a desktop, an Android device and MiniWoB++."""
