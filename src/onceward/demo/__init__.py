"""The programs that `onceward demo` runs."""
