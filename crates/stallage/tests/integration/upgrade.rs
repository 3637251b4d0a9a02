//! What the last release stored opens whole.
