"""An Android device or emulator, over adb."""
