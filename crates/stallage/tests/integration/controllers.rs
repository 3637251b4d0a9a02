//! Controllers that fail, wait or meet an object that kills them.
