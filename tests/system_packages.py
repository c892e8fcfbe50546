"""The Debian packages that some tests need. `python -m tests.system_packages` installs them, if it may."""

import ctypes.util
import functools
import os
import shutil
import subprocess
from pathlib import Path


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


DESKTOP_PROGRAMS = {"xvfb": "Xvfb", "dbus": "dbus-daemon"} | {
    name: name for name in ("xdotool", "openbox", "mousepad", "pcmanfm", "galculator")
}
PRESENT = {
    "bubblewrap": lambda: shutil.which("bwrap"),
    "chromium": chromium,
    "libosmesa6": lambda: ctypes.util.find_library("OSMesa"),
    "python3": lambda: shutil.which("python3", path="/usr/bin"),  # the sandbox's
    **{name: functools.partial(shutil.which, program) for name, program in DESKTOP_PROGRAMS.items()},
    "at-spi2-core": lambda: Path("/usr/libexec/at-spi-bus-launcher").exists(),
    "python3-pyatspi": lambda: Path("/usr/lib/python3/dist-packages/pyatspi").exists(),
    "fonts-dejavu-core": lambda: Path("/usr/share/fonts/truetype/dejavu").exists(),
}


@functools.cache
def is_missing(package):
    return not PRESENT[package]()


def install(packages):
    """Never asks for a password. False if it could not."""
    root = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    apt = [*root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if not shutil.which("apt-get") or not shutil.which(apt[0]):
        return False
    subprocess.run([*apt, "update"], check=False)  # one stale source need not stop the install
    command = [*apt, "install", "--yes", "--no-install-recommends", *packages]
    return subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode == 0


if __name__ == "__main__":
    missing = [package for package in PRESENT if is_missing(package)]
    if missing and not install(missing):
        print(f"Some tests will be skipped. To run them: sudo apt-get install {' '.join(missing)}")
