//! Internal to Stallage: the audit trail.
