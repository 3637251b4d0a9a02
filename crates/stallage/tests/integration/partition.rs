//! A replica that is cut off from kube-apiserver, wholly or in part.
