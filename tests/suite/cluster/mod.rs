//! The guard behind a real kube-apiserver, which is the judge of anything about Kubernetes.

mod chains;
mod doctor;
mod outages;
mod rotation;
mod split;
mod verdicts;
