//! The guard behind a real kube-apiserver, which is the judge of anything about Kubernetes.

mod doctor;
mod outages;
mod split;
