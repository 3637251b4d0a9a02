//! Internal to Stallage: switching on kube-apiserver's auditing.
