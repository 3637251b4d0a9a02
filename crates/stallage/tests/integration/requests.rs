//! The limits on what the requests of one Account can make a replica hold and compute.
