//! Asks a webhook about a live object, as a dry run through the apiserver. The body is kept nowhere.
//!
//! It uses the rights of the person who runs `report --recheck`. `recheck` says why the guard
//! replays saved requests instead.

use jiff::Timestamp;
use kube::api::{DynamicObject, ObjectMeta};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::flags::Flag;
use super::subject::{MAX_TEXT, denial_note};
use super::{Class, Entry, Recheck, Subject};
use crate::admission::message;
use crate::admission::reply::{BYPASSED, OVERRIDDEN};
use crate::admission::{Envelope, Operation, Phase};
use crate::clock;
use crate::k8s::api::{self, LONG_CALL};
use crate::k8s::{ApiError, custom_requests, within};
use crate::model;
use crate::model::conditions::is_guards;
use crate::model::twin_entry::original_name;
use crate::route_name::RouteName;
use crate::telemetry::{Outcome, RecheckResult};
use crate::text::{PREFIX, excerpt};

/// How many seconds a guard's clock may differ from an apiserver's.
const CLOCK_SKEW: i64 = 2;
pub const STILL_FAILING: &str = "a webhook is still failing";

/// What the apiserver sets, and refuses or ignores in a new object.
const SERVER_SET: [&str; 7] = [
    "resourceVersion",
    "uid",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "generation",
    "managedFields",
];

/// Whether there is a live object to ask about. Routine objects, such as leases, have been
/// overwritten since.
pub fn applies_to(entry: &Entry) -> bool {
    let Subject { operation, resource, .. } = &entry.subject;
    entry.outcome == Outcome::Bypassed
        && !entry.dry_run
        && matches!(operation, Operation::Create | Operation::Update)
        && !resource.contains('/')
        && (entry.class != Class::Routine || resource == "pods")
}

/// One object, and the entries that it may have skipped.
pub struct RecheckQuery<'a> {
    pub subject: Subject,
    /// When it was first and last written.
    pub written: (Timestamp, Timestamp),
    /// By route: the entry, or why an admitted dry run would not show that it was asked.
    pub webhooks: Vec<(RouteName, Result<&'a model::Entry, &'static str>)>,
}

pub struct Answer {
    /// The result, which quotes nothing that the webhook said and so may be stored.
    pub recheck: Recheck,
    /// It may quote the object, so it is only for the person who asked.
    pub denial_text: Option<String>,
    pub flag: Option<Flag>,
}

impl Answer {
    /// For the person who asked, and never to be stored.
    pub fn shown(&self) -> Recheck {
        let detail = self.denial_text.clone().or(self.recheck.detail.clone());
        Recheck { detail, ..self.recheck.clone() }
    }
}

impl RecheckQuery<'_> {
    fn routes(&self) -> impl Iterator<Item = &RouteName> {
        self.webhooks.iter().map(|(route, _)| route)
    }

    fn has_entry(&self, name: &str) -> bool {
        self.routes().any(|route| [name, original_name(name)].contains(&route.entry()))
    }

    fn is_mutating(&self) -> bool {
        self.routes().any(|route| route.phase() == Some(Phase::Mutating))
    }
}

pub async fn ask(client: &Client, query: &RecheckQuery<'_>) -> Answer {
    let subject = &query.subject;
    let asking = async {
        if Envelope::sample("", subject.operation, &subject.resource, "").is_sensitive() {
            return Err("the bodies of Secrets, tokens and reviews are never read".into());
        }
        let (api, live) = find(client, query).await.map_err(|error| match error {
            ApiError::NotFound(_) => "the object no longer exists".into(),
            error => error.to_string(),
        })?;
        let replaced = match subject.operation {
            Operation::Update => live["metadata"]["name"].as_str(),
            _ => None,
        };
        let sent = object_to_send(query, &live);
        let answer = custom_requests::dry_run_with_warnings(&api, replaced, &sent)
            .await
            .map_err(|error| error.to_string())?;
        let mut caveat = None;
        for (_, webhook) in &query.webhooks {
            caveat = match webhook {
                _ if caveat.is_some() => break,
                Ok(webhook) => unselected(client, subject, webhook, &live).await,
                Err(caveat) => Some(*caveat),
            };
        }
        let recheck = interpret(query, &sent, &answer, caveat);
        let said = if recheck.is_denial() { answer.body()["message"].as_str() } else { None };
        let text = said.map(|said| message::denial(said).map_or(said, |(_, text)| text));
        Ok::<_, String>((recheck, text.map(|text| excerpt(text, MAX_TEXT)), live))
    };
    let (recheck, denial_text, live) =
        asking.await.unwrap_or_else(|why| (Recheck::unknown(why), None, Value::Null));
    let flag = Flag::of_object(subject, &recheck, &live);
    Answer { recheck: Recheck { live: Some(clock::now()), ..recheck }, denial_text, flag }
}

/// Says why the apiserver may have skipped the webhook in the dry run. For example, the object may
/// have new labels.
async fn unselected(
    client: &Client,
    subject: &Subject,
    webhook: &model::Entry,
    live: &Value,
) -> Option<&'static str> {
    let labels = |object: &Value| {
        serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default()
    };
    let matcher = webhook.matcher();
    let namespace = match &*subject.namespace {
        _ if matcher.namespace_selector.0.selects_all() => None,
        "" => (subject.resource == "namespaces").then(|| Ok(live.clone())),
        name => {
            let namespaces = api::of_resource(client, "namespaces", "");
            Some(within(LONG_CALL, namespaces.get(name)).await.map(|namespace| json!(namespace)))
        }
    };
    if webhook.match_conditions.iter().any(|condition| !is_guards(&condition.name)) {
        Some("it is admitted, but its webhook's matchConditions may have skipped it")
    } else if !matcher.object_selector.matches(&labels(live)) {
        Some("its labels now exempt it from its webhook")
    } else if namespace.is_some_and(|found| {
        !found.is_ok_and(|namespace| matcher.namespace_selector.matches(&labels(&namespace)))
    }) {
        Some("its namespace is now exempt from its webhook, or cannot be read")
    } else {
        None
    }
}

/// Finds the live object. Under a generated name, that is the last one that was made at the time.
async fn find(
    client: &Client,
    query: &RecheckQuery<'_>,
) -> Result<(Api<DynamicObject>, Value), ApiError> {
    let subject = &query.subject;
    let api = api::in_preferred_version(client, &subject.resource, &subject.namespace).await?;
    let is_wanted = |metadata: &ObjectMeta| {
        is_written_object(subject, query.written, query.is_mutating(), metadata)
    };
    let mut name = subject.name.clone();
    if name.ends_with('*') {
        let all = api::list_metadata(&api).await?;
        let latest = all.into_iter().filter(is_wanted).max_by_key(created);
        name =
            latest.and_then(|metadata| metadata.name).ok_or(ApiError::NotFound(String::new()))?;
    }
    let object = within(LONG_CALL, api.get(&name)).await?;
    if is_wanted(&object.metadata) {
        Ok((api, json!(object)))
    } else {
        Err(ApiError::NotFound(String::new()))
    }
}

/// Whether this live object is the one that was written then, and not a later one that took its name.
pub fn is_written_object(
    subject: &Subject,
    (first, last): (Timestamp, Timestamp),
    is_mutating: bool,
    metadata: &ObjectMeta,
) -> bool {
    // An object gets its creation time after the mutating webhooks, which may take the whole 34s.
    let end = last.as_second() + if is_mutating { 34 } else { CLOCK_SKEW };
    match subject.name.strip_suffix('*') {
        Some(prefix) => {
            let span = first.as_second() - CLOCK_SKEW..=end;
            metadata.generate_name.as_deref() == Some(prefix)
                && created(metadata).is_some_and(|at| span.contains(&at))
        }
        None => metadata.name.as_ref() == Some(&subject.name) && created(metadata) <= Some(end),
    }
}

fn created(metadata: &ObjectMeta) -> Option<i64> {
    metadata.creation_timestamp.as_ref().map(|time| time.0.as_second())
}

/// The body that repeats the operation. The apiserver notices a taken name only after admission, so
/// a verdict needs no other name. A mutated object comes back only if its name is free.
fn object_to_send(query: &RecheckQuery<'_>, live: &Value) -> Value {
    let subject = &query.subject;
    let mut object = live.clone();
    let name = live["metadata"]["name"].as_str().unwrap_or_default();
    if subject.operation == Operation::Update {
        return object;
    }
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, _| !SERVER_SET.contains(&key.as_str()));
        if query.is_mutating() {
            let stem = name[..name.floor_char_boundary(44)].trim_end_matches(['-', '.']);
            metadata.insert("name".into(), format!("{stem}-recheck").into());
        }
    }
    undo_completion(subject, &mut object);
    object
}

/// Takes out what the apiserver adds to a new object, and refuses when it is there already.
fn undo_completion(subject: &Subject, object: &mut Value) {
    let Some(spec) = object.get_mut("spec").filter(|spec| spec.is_object()) else { return };
    match &*subject.resource {
        "pods" => remove_keys(spec, &["matchLabelKeys", "mismatchLabelKeys"]),
        "services" if spec["clusterIP"] != "None" => {
            remove_keys(spec, &["clusterIP", "clusterIPs", "nodePort", "healthCheckNodePort"]);
        }
        "jobs.batch" => spec["manualSelector"] = true.into(),
        _ => {}
    }
}

fn remove_keys(value: &mut Value, keys: &[&str]) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !keys.contains(&key.as_str()));
            fields.values_mut().for_each(|field| remove_keys(field, keys));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| remove_keys(item, keys)),
        _ => {}
    }
}

fn interpret(
    query: &RecheckQuery<'_>,
    sent: &Value,
    answer: &http::Response<Value>,
    caveat: Option<&str>,
) -> Recheck {
    let subject = &query.subject;
    let body = answer.body();
    let status = answer.status();
    let message =
        if status.is_success() { "" } else { body["message"].as_str().unwrap_or_default() };
    let warns = |text: &str| {
        answer
            .headers()
            .get_all("warning")
            .iter()
            .any(|warning| String::from_utf8_lossy(warning.as_bytes()).contains(text))
    };
    let is_bypassed = query.routes().any(|route| warns(&format!("{PREFIX} {BYPASSED} {route} ")));
    let is_admitted = status.is_success() || body["reason"] == "AlreadyExists";
    let content = |object: &Value| {
        let mut object = object.clone();
        undo_completion(subject, &mut object);
        let fields = object
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !["metadata", "status"].contains(&key.as_str()));
        (
            Vec::from_iter(fields.map(|(_, value)| value.clone())),
            ["labels", "annotations"].map(|key| object["metadata"][key].clone()),
        )
    };
    match message::denial(message) {
        Some((by, _)) if query.has_entry(by) => {
            Recheck::denied(denial_note(original_name(by), status.as_u16().into()))
        }
        Some((by, _)) => {
            Recheck::unknown(format!("another webhook, {}, denies the dry run", excerpt(by, 253)))
        }
        // A copy of the condition may have kept this policy from judging the request.
        None if let Some(policy) = message::denying_policy(message) => {
            Recheck::denied(format!("the admission policy {} denies it", excerpt(policy, 253)))
        }
        None if message::is_failed_call(message) || is_bypassed => Recheck::unknown(STILL_FAILING),
        None if warns(OVERRIDDEN) => {
            Recheck::unknown("a webhook denies the dry run, and an override lifts that")
        }
        None if status == 403 && message.contains(" cannot ") => Recheck::unknown(format!(
            "you may not {} it, which a dry run needs",
            subject.operation.as_str().to_lowercase()
        )),
        // The apiserver's message may quote the object.
        None if !is_admitted => Recheck::unknown(format!(
            "the apiserver refuses the dry run by itself, with HTTP {}",
            status.as_u16()
        )),
        None if let Some(caveat) = caveat => Recheck::unknown(caveat),
        None if query.is_mutating() && status.is_success() && content(sent) != content(body) => {
            Recheck::of(RecheckResult::Mutated)
        }
        None => Recheck::of(RecheckResult::Allowed),
    }
}
