//! `apiserver-cannot-call`: the server answers doctor, but the apiserver's own calls fail.

use super::hook::Hook;
use super::{Code, Context, Finding, Severity};
use crate::model::{CallTarget, Calls, DialResult, Gap, Role, Unchecked};

/// What the apiserver's own evidence adds, for a target in which doctor's dials found no error.
pub enum Sight {
    Nothing,
    Fault { finding: Box<Finding>, hangs: bool },
    Gap(Unchecked),
}

pub fn sight(context: &Context<'_>, target: &CallTarget, is_served: bool) -> Sight {
    let (Some(evidence), Role::Admission | Role::Conversion) =
        (&context.snapshot.apiserver, target.role)
    else {
        return Sight::Nothing;
    };
    let key = |hook: &Hook| (hook.phase, hook.entry.name.clone());
    let hook = context.hook(target);
    let (ever, lately) =
        hook.and_then(|it| evidence.calls.get(&key(it))).copied().unwrap_or_default();
    let proxied =
        target.config.destination().ok().and_then(|it| evidence.proxied.get(&it.authority));
    // The counters know an entry by its name alone.
    let is_shared =
        hook.is_some_and(|hook| context.hooks.iter().filter(|it| key(it) == key(hook)).count() > 1);
    let lately = if is_shared { Calls::default() } else { lately };

    let address = target.address();
    let fault = |severity, seen: String, hangs| {
        let summary = format!("The apiserver's own calls to {address} fail.");
        let finding = Finding::new(Code::ApiserverCannotCall, severity, summary)
            .evidence([seen])
            .evidence(is_served.then(|| "it finishes a TLS handshake with doctor".into()))
            .cure("Open the path from the control plane to the pods' port: a firewall, a security group, a NetworkPolicy or Konnectivity. If that is open, the server hangs or answers with errors: see its log.", []);
        Sight::Fault { finding: Box::new(finding), hangs }
    };
    let gap = |why: String| {
        Sight::Gap(Unchecked::new(
            Gap::NotSeen,
            format!("the apiserver's own path to {address}"),
            why,
        ))
    };
    let counted = format!(
        "the apiserver's metrics show that {} of {} calls failed while doctor looked",
        lately.failed,
        lately.made.max(lately.failed)
    );
    match proxied {
        // A tenant can make a call fail, by a short timeout, but cannot keep the others from succeeding.
        _ if lately.failed > 0 && lately.made > lately.failed => {
            fault(Severity::Warning, counted, false)
        }
        _ if lately.made > lately.failed => Sight::Nothing,
        Some(Some(DialResult::Hung(why))) => {
            fault(Severity::Error, format!("through the apiserver's proxy, {why}"), true)
        }
        Some(Some(DialResult::Down(why))) => {
            fault(Severity::Error, format!("through the apiserver's proxy, {why}"), false)
        }
        _ if lately.failed > 0 => fault(Severity::Error, counted, false),
        _ if ever.failed > 0 && !is_shared => gap(format!(
            "{} of its {} calls there have failed since it started, and it made none while doctor looked",
            ever.failed,
            ever.made.max(ever.failed)
        )),
        Some(None) => Sight::Nothing,
        // Where the dial told nothing either, that is listed already.
        _ if evidence.shares_path || !is_served => Sight::Nothing,
        Some(Some(DialResult::Unknown(why))) => {
            gap(format!("it made no call while doctor looked, and {why}"))
        }
        _ => gap("it made no call while doctor looked".into()),
    }
}
