//! Leaving ends access, and lifts no limit.
