//! What is refused while an object that it depends on cannot be read.
