"""One shop from end to end under faults. docs/drill.md describes it."""
