"""Tells what an agent's harness or its user wrote from what the environment answered."""

import re

NOT_THE_ENVIRONMENT = "a call that the user or the harness answered, such as a refused permission"

_OPEN, _CLOSE = "<system-reminder>", "</system-reminder>"
_ANSWERS = re.compile(
    r"\s*(?:<tool_use_error>|Error: )?(?:"
    r"The user doesn't want to (?:proceed with this tool use|take this action)"
    r"|\[Request interrupted by user"
    r"|Permission to use \S+ .{0,2000}?(?:has been|was) denied"
    r"|Permission for this (?:action|tool use) (?:has been|was) denied"
    r"|Claude requested permissions to "
    r"|PreToolUse:\S+ hook (?:blocking )?error"
    r"|User has (?:answered your questions?|approved your plan)"
    r"|(?:exec command|patch) rejected by user"
    r"|aborted by user(?: after [\d.]+s)?\Z"
    r")",
    re.DOTALL,
)
_NOTICES = (
    *("[Request interrupted by user", "<command-name>", "<local-command-", "<task-notification>"),  # Claude Code
    *("<environment_context>", "<user_instructions>", "# AGENTS.md instructions for ", "<turn_aborted>"),  # Codex
)


def is_harness_answer(result: str) -> bool:
    """Whether a call's result says that the call was refused or interrupted, or holds the user's own answer."""
    return _ANSWERS.match(result) is not None


def without_reminders(text: str) -> str:
    """Removes the reminders before and after a text. One in the middle may be part of a file, and stays."""
    if _OPEN not in text:
        return text
    start, end = 0, len(text)
    while (last := text.rfind(_OPEN, 0, end)) >= 0 and text[last:end].rstrip().endswith(_CLOSE):
        end = last
    while (first := text.find(_OPEN, start, end)) >= 0 and not text[start:first].strip():
        if (close := text.find(_CLOSE, first, end)) < 0:
            break
        start = close + len(_CLOSE)
    kept = text[start:end].lstrip("\n") if start else text[:end]
    return kept.rstrip("\n") if end < len(text) else kept


def users_words(message: str) -> str:
    """Returns what the user wrote in a message of the user's role, which is nothing if the harness sent it."""
    words = without_reminders(message)
    return "" if words.lstrip().startswith(_NOTICES) else words
