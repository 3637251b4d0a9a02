//! Network isolation.
