//! Internal to Stallage: what is wrong with a cluster.
