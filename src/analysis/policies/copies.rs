//! `condition-copied`: an admission policy that the guard's condition switches off.

use crate::analysis::{Code, Context, Finding, Severity};
use crate::model::Object;
use crate::model::admission_policy::AdmissionPolicy;

pub fn copies(context: &Context<'_>) -> Vec<Finding> {
    let finding = |(kind, policy): &(&'static str, AdmissionPolicy)| {
        let sources =
            context.hooks.iter().filter(|hook| !hook.is_twin && policy.copies(&hook.entry));
        let seen: Vec<_> = sources
            .map(|hook| format!("the same text is on the {} of {}", hook.shown(), hook.object.name))
            .collect();
        // A copy of the cold-start condition that leaves out pods is harmless: the guard intends
        // such a policy to have it.
        let is_wide = policy.has_wide_copy()
            || context.hooks.iter().any(|hook| hook.is_protected() && policy.copies(&hook.entry));
        let summary =
            "It carries the guard's match condition, so critical requests skip it, with no trace.";
        let cure = "Protect the webhook that it was copied from in mode standby, and ship no condition for it. Then have the policy's owner write the policy again, or remove that condition by hand.";
        is_wide.then(|| {
            Finding::new(Code::ConditionCopied, Severity::Error, summary)
                .about([Object { kind, name: policy.metadata.name.clone() }])
                .evidence(seen)
                .cure(cure, [])
        })
    };
    context.snapshot.policies.iter().filter_map(finding).collect()
}
