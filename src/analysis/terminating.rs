//! `namespace-stuck`: a deleted namespace that a webhook holds in Terminating.

use super::hook::Hook;
use super::requests::Request;
use super::{Code, Context, Diagnosis, Finding, Severity, grouped};
use crate::admission::Operation;
use crate::model::objects::Namespace;
use crate::model::{Object, Role};
use crate::text::{excerpt, first_few};

const CONTROLLER: &str = "system:serviceaccount:kube-system:namespace-controller";

pub fn namespaces(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let deleted = context
        .snapshot
        .namespaces
        .values()
        .filter(|namespace| namespace.metadata.deletion_timestamp.is_some());
    let held = deleted.filter_map(|namespace| {
        holder(context, diagnoses, namespace)
            .map(|(object, why)| (object, (&namespace.metadata.name, why)))
    });
    let finding = |(object, held): (Object, Vec<(&String, String)>)| {
        let names = first_few(held.iter().map(|(name, _)| name), 4);
        Finding::new(Code::NamespaceStuck, Severity::Error, format!("It holds a deleted namespace in Terminating: {names}."))
            .about([object.clone()])
            .evidence(held.iter().take(6).map(|(name, why)| format!("{name}: {why}")))
            .cure("Mend the webhook, and the deletion goes on. Removing the namespace's finalizer would leave its objects in etcd. If the webhook was removed on purpose, save and delete what it left behind:", [context.commands.delete(&object)])
    };
    grouped(held).into_iter().map(finding).collect()
}

fn holder(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    namespace: &Namespace,
) -> Option<(Object, String)> {
    let failures =
        namespace.status.conditions.iter().filter(|condition| condition.status == "True");
    let named = failures.map(|condition| &condition.message).find_map(|said| {
        let names = |hook: &&Hook| said.contains(&format!("webhook \"{}\"", hook.entry.name));
        let converts = |diagnosis: &&Diagnosis| {
            let group = diagnosis.target.object.name.split_once('.').map(|(_, group)| group);
            diagnosis.target.role == Role::Conversion
                && group
                    .is_some_and(|group| said.contains(&format!("conversion webhook for {group}/")))
        };
        let conversion =
            || diagnoses.iter().find(converts).map(|diagnosis| diagnosis.target.object.clone());
        Some((
            context.hooks.iter().find(names).map(Hook::original).or_else(conversion)?,
            excerpt(said, 300),
        ))
    });
    // If the webhook blocks writes to the namespace itself, the controller cannot even record the
    // failure.
    let gating = || {
        let name = Some(namespace.metadata.name.clone());
        let finish = Request {
            namespace_object: name,
            ..Request::new(CONTROLLER, Operation::Update, "namespaces/finalize", "")
        };
        let is_dead = |hook: &&Hook| hook.fails_closed() && hook.is_dead(diagnoses);
        let hook = context
            .hooks
            .iter()
            .filter(is_dead)
            .find(|hook| hook.gates(context.snapshot, &finish, &namespace.metadata.labels))?;
        Some((
            hook.object.clone(),
            format!("{} is down, and gates {}", hook.shown(), finish.shown()),
        ))
    };
    named.or_else(gating)
}
