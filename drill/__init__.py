"""One shop from end to end under faults. docs/internals/drill.md describes it."""
