//! Who may submit reviews and read metrics.
