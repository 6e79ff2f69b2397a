//! The objects that a webhook would deny or change, and that still exist. Only their metadata is read.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Vacant;

use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use kube::api::ObjectMeta;
use serde::Serialize;

use crate::admission::{Operation, Phase};
use crate::analysis::{Commands, named};
use crate::audit::Entry;
use crate::audit::live_recheck::is_written_object;
use crate::audit::report::Report;
use crate::k8s::{ApiError, api};
use crate::shell::shell_word;
use crate::telemetry::RecheckResult;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FlaggedObject {
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub webhook: String,
    /// `denied` or `mutated`.
    pub result: RecheckResult,
    pub detail: Option<String>,
    /// `null` where it was made while nothing was recorded.
    pub user: Option<String>,
    pub operation: Operation,
    pub time: Timestamp,
    /// Why it is not known whether it still exists.
    pub unconfirmed: Option<String>,
    pub command: String,
}

/// Returns the objects, with the denied ones first.
pub async fn flagged_objects(
    client: &Client,
    report: &Report,
    commands: &Commands,
) -> Vec<FlaggedObject> {
    let mut listed = BTreeMap::new();
    let mut flagged = Vec::new();
    for entry in report.listing.bypasses.iter().filter(|entry| entry.is_flagged() && !entry.dry_run)
    {
        let resource = whole_resource(entry);
        let namespace = entry.subject.namespace.as_str();
        if let Vacant(slot) = listed.entry((resource, namespace)) {
            let listing = async {
                api::list_metadata(&api::in_preferred_version(client, resource, namespace).await?)
                    .await
            };
            slot.insert(listing.await);
        }
        flagged.extend(
            listed.get(&(resource, namespace)).into_iter().flat_map(|live| of_bypass(entry, live)),
        );
    }
    for made in report.gaps.iter().flat_map(|gap| &gap.objects) {
        let Some(recheck) = &made.recheck else { continue };
        let Some(result @ (RecheckResult::Denied | RecheckResult::Mutated)) = recheck.result else {
            continue;
        };
        flagged.push(FlaggedObject {
            resource: made.resource.clone(),
            namespace: made.namespace.clone(),
            name: made.name.clone(),
            webhook: made.routes.iter().map(|route| route.configuration()).unique().join(" or "),
            result,
            detail: recheck.detail.clone(),
            user: None,
            operation: Operation::Create,
            time: made.created,
            unconfirmed: None,
            command: String::new(),
        });
    }
    // An object can be both among the bypasses and in a gap, and only the first knows its user.
    flagged.sort_by_key(|object| {
        (object.result != RecheckResult::Denied, object.user.is_none(), object.time)
    });
    let distinct = flagged.into_iter().unique_by(|object| {
        (object.resource.clone(), object.namespace.clone(), object.name.clone())
    });
    distinct.map(|object| FlaggedObject { command: command(&object, commands), ..object }).collect()
}

/// A write to a subresource, such as a pod's status, changed the object that has it.
fn whole_resource(entry: &Entry) -> &str {
    entry.subject.resource.split('/').next().unwrap_or_default()
}

/// One for each live object that the request wrote. A generated name may stand for several.
fn of_bypass(entry: &Entry, live: &Result<Vec<ObjectMeta>, ApiError>) -> Vec<FlaggedObject> {
    let subject = &entry.subject;
    let Some(result) = entry.result() else { return Vec::new() };
    let object = |name: &str, unconfirmed| FlaggedObject {
        resource: whole_resource(entry).into(),
        namespace: subject.namespace.clone(),
        name: name.into(),
        webhook: subject.webhook().into(),
        result,
        detail: entry.recheck.as_ref().and_then(|recheck| recheck.detail.clone()),
        user: Some(subject.user.clone()),
        operation: subject.operation,
        time: entry.first,
        unconfirmed,
        command: String::new(),
    };
    // A static route does not say which kind of webhook it leads to.
    let may_mutate = subject.route.phase() != Some(Phase::Validating);
    match live {
        Ok(all) => all
            .iter()
            .filter(|metadata| {
                is_written_object(subject, (entry.first, entry.last), may_mutate, metadata)
            })
            .filter_map(|metadata| Some(object(metadata.name.as_deref()?, None)))
            .collect(),
        Err(ApiError::NotFound(_)) => Vec::new(),
        Err(error) => vec![object(&subject.name, Some(error.to_string()))],
    }
}

/// A pod cannot be edited into shape, but its controller makes a new one, which the webhook judges.
fn command(object: &FlaggedObject, commands: &Commands) -> String {
    let target = named(&object.resource, &object.name);
    let words = match (object.resource.as_str(), object.operation) {
        _ if object.name.ends_with('*') => format!("get {}", shell_word(&object.resource)),
        ("pods", Operation::Create) => format!("delete {target}"),
        (_, Operation::Create | Operation::Update) => format!("edit {target}"),
        _ => format!("describe {target}"),
    };
    commands.kubectl(&object.namespace, &words)
}
