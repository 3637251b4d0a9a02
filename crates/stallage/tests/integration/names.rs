//! Which names a Space may have.
