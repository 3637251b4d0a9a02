//! Internal to Stallage: switching on kube-apiserver's auditing.

mod standard;

pub use standard::{Depth, policy};
