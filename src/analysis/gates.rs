//! Which step of a pod's start an entry is called for.

use super::Context;
use super::hook::Hook;
use super::start::{self, Write};
use crate::model::objects::Workload;

/// The first step in starting a system workload's pod that `hook` is called for.
pub fn workload_gate(context: &Context<'_>, hook: &Hook, workload: &Workload) -> Option<String> {
    // A chart's output may leave the namespace to the installer.
    let namespace = Some(&*workload.metadata.namespace).filter(|namespace| !namespace.is_empty());
    first_gate(
        context,
        hook,
        &start::pod(&workload.kind, namespace.unwrap_or("kube-system"), &workload.spec.template),
    )
}

pub fn first_gate(context: &Context<'_>, hook: &Hook, writes: &[Write]) -> Option<String> {
    let gated =
        writes.iter().find(|write| hook.gates(context.snapshot, &write.request, &write.labels));
    gated.map(|write| {
        format!("{} {}", write.request.envelope.operation, write.request.envelope.resource)
    })
}
