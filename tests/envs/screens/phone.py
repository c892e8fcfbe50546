"""A stand-in for `adb` and a phone with one app, a list of notes. Commands go through a real shell, as on a device.

The files in the phone's folder are its state. Each line of `failures` makes one dump fail in that way.
"""

import json
import sys
from pathlib import Path

SERIAL, PACKAGE, SIZE = "stand-in-1", "org.example.notes", (108, 240)
ADB = """#!/bin/sh
if [ "$1 $2" != "-s {serial}" ] || [ -e {folder}/unplugged ]; then echo "adb: device '$2' not found" >&2; exit 1; fi
[ "$3" = get-state ] && exec echo device
shift 3
cd {folder} && PATH={folder}:$PATH exec sh -c "$(printf %s "$*" | sed 's#/data/local/tmp/##g')"
"""
FAILURES = {
    "busy": "ERROR: could not get idle state.",
    "null": "ERROR: null root node returned by UiTestAutomationBridge.",
    "silent": "",
}


def install(folder):
    """Returns the path of its `adb`."""
    scripts = dict.fromkeys(
        ("input", "uiautomator", "monkey", "screencap"), f'#!/bin/sh\nexec {sys.executable} -S {__file__} "$0" "$@"\n'
    )
    scripts |= {"adb": ADB.format(serial=SERIAL, folder=folder), "sleep": "#!/bin/sh\n"}
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    for name in ("notes", "failures", "log"):
        (folder / name).touch()
    return str(folder / "adb")


def nodes(state):
    if state["app"] is None:
        return [("Notes", "TextView", True)]
    notes = [(line, "TextView", False) for line in Path("notes").read_text().splitlines()]
    return [(state["draft"], "EditText", True), ("Clear", "Button", True), *notes]


def dump(state, path):
    from html import escape

    failure, *rest = Path("failures").read_text().splitlines() or [None]
    Path("failures").write_text("\n".join(rest))
    if failure in FAILURES:
        print(FAILURES[failure])
        return
    shown = [("Loading", "TextView", False)] if failure == "moving" else nodes(state)
    rows = "".join(
        f'<node text="{escape(text)}" class="android.widget.{kind}" clickable="{str(clickable).lower()}" '
        f'enabled="true" bounds="[0,{20 * row}][108,{20 * row + 20}]" />'
        for row, (text, kind, clickable) in enumerate(shown)
    )
    whole = "<?xml version='1.0' encoding='UTF-8' standalone='yes' ?><hierarchy rotation=\"0\">"
    whole += f'<node class="android.widget.FrameLayout" bounds="[0,0][108,240]">{rows}</node></hierarchy>'
    Path(path).write_text(whole[: len(whole) // 2] if failure == "cut" else whole)
    print(f"UI hierchary dumped to: {path}")  # Android's own spelling


def play(state, words):
    match words:
        case ["monkey", "-p", package, *_] if package == PACKAGE:
            state["app"] = PACKAGE
        case ["input", "tap", _, y] if state["app"] is None:
            state["app"] = PACKAGE if int(y) < 20 else None
        case ["input", "tap", _, y] if int(y) // 20 == 1:
            Path("notes").write_text("")
        case ["input", "text", text] if state["app"]:
            state["draft"] += text.replace("%s", " ")
        case ["input", "keyevent", "66"] if state["draft"]:
            Path("notes").write_text(Path("notes").read_text() + state["draft"] + "\n")
            state["draft"] = ""
        case ["input", "keyevent", "3" | "4"]:
            state["app"] = None


if __name__ == "__main__":
    words, stored = [Path(sys.argv[1]).name, *sys.argv[2:]], Path("state")
    state = json.loads(stored.read_text()) if stored.exists() else {"app": None, "draft": ""}
    if words[0] == "uiautomator":
        dump(state, words[2])
    elif words[0] == "screencap":
        sys.stdout.buffer.write(Path("screen.png").read_bytes())
    else:
        Path("log").write_text(Path("log").read_text() + " ".join(words) + "\n")
        play(state, words)
        stored.write_text(json.dumps(state))
