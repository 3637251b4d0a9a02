//! The limit on how much of a replica's memory the objects of one Account take.
