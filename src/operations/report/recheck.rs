//! `report --recheck`: a dry run for each live object, and an Event on those that the webhook objects to.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use serde::Deserialize;

use crate::admin::Status;
use crate::admin::replicas::Replica;
use crate::admission::Operation;
use crate::audit::live_recheck::{self, Answer, RecheckQuery, STILL_FAILING};
use crate::audit::record::{Record, is_silent};
use crate::audit::report::{Gap, GapObject};
use crate::audit::store::{self, GuardId};
use crate::audit::{Entry, Subject};
use crate::clock;
use crate::k8s::snapshot::Progress;
use crate::k8s::{ApiError, policies};
use crate::model::conditions::has_condition;
use crate::model::stage::Path;
use crate::model::standby::FallbackReason;
use crate::model::{self, Configurations, Key};
use crate::route_name::RouteName;

pub struct Rechecker<'a> {
    client: &'a Client,
    cluster: &'a Configurations,
    /// The status of each replica that is running.
    guards: Vec<Status>,
    /// Why a policy may not judge a dry run.
    copy_caveat: Option<&'static str>,
    progress: Progress<'a>,
    /// The routes of the dry runs that a failing webhook cut short.
    failing: BTreeSet<RouteName>,
    /// An object can be both among the bypasses and in a gap.
    flagged: BTreeSet<String>,
    unraised: Option<ApiError>,
}

/// A webhook that is just back has a backlog of real work.
const AT_ONCE: usize = 4;

impl<'a> Rechecker<'a> {
    pub async fn new(
        client: &'a Client,
        cluster: &'a Configurations,
        replicas: &BTreeMap<String, Replica>,
        record: &Record,
        progress: Progress<'a>,
    ) -> Self {
        let now = clock::now();
        let has_ended = |id: &String| record.runs.iter().any(|run| run.id == *id && run.ended);
        let running = replicas
            .iter()
            .filter(|(id, replica)| !is_silent(replica.heartbeat.seen, now) && !has_ended(id));
        let guards =
            running.filter_map(|(_, replica)| Status::deserialize(&replica.status).ok()).collect();
        let is_copied = model::standby::Shared::all(cluster).any(|shared| {
            shared
                .fallbacks
                .iter()
                .any(|fallback| fallback.reason == FallbackReason::ConditionCopied)
        });
        let copy_caveat = match policies::list(client).await {
            Ok(all) if all.iter().any(|(_, policy)| policy.has_copy_for_people()) => Some(
                "an admission policy has a copy of the guard's condition, so it did not judge the dry run",
            ),
            Err(_) if is_copied => {
                Some("an admission policy copies the guard's condition, and you may not list those")
            }
            _ => None,
        };
        Self {
            client,
            cluster,
            guards,
            copy_caveat,
            progress,
            failing: BTreeSet::new(),
            flagged: BTreeSet::new(),
            unraised: None,
        }
    }

    /// Stores the verdicts on the record's bypasses. Only `record`, which is for showing, gets the denials' texts.
    pub async fn bypasses(
        &mut self,
        guard_id: &GuardId,
        record: &mut Record,
        since: Timestamp,
    ) -> Result<(), store::Error> {
        let is_due = |entry: &Entry| entry.last >= since && live_recheck::applies_to(entry);
        let entries =
            record.runs.iter().flat_map(|run| &run.bypasses).filter(|entry| is_due(entry));
        let entries = Vec::from_iter(
            entries.sorted_by_key(|entry| entry.class).unique_by(|entry| &entry.subject),
        );
        let queries = entries.iter().map(|Entry { subject, first, last, .. }| {
            self.query(subject.clone(), (*first, *last), std::slice::from_ref(&subject.route))
        });
        let answers = self.ask_all(queries.collect()).await;
        let answers: HashMap<_, _> = (entries.iter().zip(answers))
            .filter_map(|(entry, answer)| Some((entry.subject.clone(), answer?)))
            .collect();

        let take = |record: &mut Record| {
            for entry in record.entries_mut().filter(|entry| is_due(entry)) {
                if let Some(answer) = answers.get(&entry.subject) {
                    entry.take_live_recheck(answer.recheck.clone());
                }
            }
            !answers.is_empty()
        };
        take(record);
        for entry in record.entries_mut() {
            let answer = answers.get(&entry.subject).filter(|answer| answer.denial_text.is_some());
            if let (Some(answer), true) = (answer, is_due(entry)) {
                entry.recheck = Some(answer.shown());
            }
        }
        guard_id.update_record(self.client, take).await.map(drop)
    }

    /// The record has no place for these verdicts, so only their Events last.
    pub async fn made_in(&mut self, gaps: &mut [Gap]) {
        let mut routes = BTreeMap::<_, BTreeSet<_>>::new();
        for object in gaps.iter().flat_map(|gap| &gap.objects) {
            routes.entry(identity(object)).or_default().extend(object.routes.iter().cloned());
        }
        let query = |((created, resource, namespace, name), routes): (&Identity, &BTreeSet<_>)| {
            let routes = Vec::from_iter(routes.iter().cloned());
            let subject = Subject {
                route: routes.first().cloned().unwrap_or_default(),
                path: String::new(),
                user: "someone".into(),
                operation: Operation::Create,
                resource: resource.clone(),
                namespace: namespace.clone(),
                name: name.clone(),
            };
            self.query(subject, (*created, *created), &routes)
        };
        let answers = self.ask_all(routes.iter().map(query).collect()).await;
        let answers = BTreeMap::from_iter(routes.keys().zip(answers));
        for object in gaps.iter_mut().flat_map(|gap| &mut gap.objects) {
            object.recheck =
                answers.get(&identity(object)).and_then(Option::as_ref).map(Answer::shown);
        }
    }

    /// What was left undone, for the person who asked.
    pub fn shortfalls(&self) -> Vec<String> {
        let failing = self.failing.iter().map(|route| {
            format!("what bypassed {route} was not rechecked, since {STILL_FAILING}; run this again once it is back")
        });
        failing
            .chain(self.unraised.iter().map(|error| format!("an Event was not raised: {error}")))
            .collect()
    }

    fn query(
        &self,
        subject: Subject,
        written: (Timestamp, Timestamp),
        routes: &[RouteName],
    ) -> RecheckQuery<'a> {
        let entry = |route: &RouteName| {
            let entry = webhook(route, &subject, self.cluster, &self.guards);
            (route.clone(), self.copy_caveat.map_or(entry, Err))
        };
        RecheckQuery { webhooks: routes.iter().map(entry).collect(), subject, written }
    }

    /// `None` for each that a failing webhook kept from a verdict.
    async fn ask_all(&mut self, queries: Vec<RecheckQuery<'a>>) -> Vec<Option<Answer>> {
        let mut answers = Vec::new();
        for batch in queries.chunks(AT_ONCE) {
            (self.progress)(&format!("rechecking {} of {}", answers.len() + 1, queries.len()));
            let ask = async |query: &RecheckQuery<'_>| {
                // Each further dry run would only be one more bypass.
                if self.failing.contains(&query.subject.route) {
                    return None;
                }
                Some(live_recheck::ask(self.client, query).await)
            };
            for (query, mut answer) in batch.iter().zip(join_all(batch.iter().map(ask)).await) {
                if answer
                    .take_if(|answer| answer.recheck.detail.as_deref() == Some(STILL_FAILING))
                    .is_some()
                {
                    self.failing.insert(query.subject.route.clone());
                }
                if let Some(flag) = answer.as_ref().and_then(|answer| answer.flag.as_ref())
                    && self.flagged.insert(flag.identity())
                {
                    self.unraised = self.unraised.take().or(flag.raise(self.client).await.err());
                }
                answers.push(answer);
            }
        }
        answers
    }
}

/// An object's creation time, resource, namespace and name. Gaps may overlap, and list it twice.
type Identity = (Timestamp, String, String, String);

fn identity(object: &GapObject) -> Identity {
    (object.created, object.resource.clone(), object.namespace.clone(), object.name.clone())
}

/// Finds the route's webhook entry. The error says why a dry run might be admitted without that
/// entry being asked.
fn webhook<'a>(
    route: &RouteName,
    subject: &Subject,
    cluster: &'a Configurations,
    guards: &[Status],
) -> Result<&'a model::Entry, &'static str> {
    let key = route.phase().map(|phase| Key { phase, name: route.configuration().into() });
    let found = key.and_then(|key| {
        Some((cluster.get(&key)?.entries.iter().find(|entry| entry.name == route.entry())?, key))
    });
    let Some((entry, key)) = found else {
        return Err("its webhook is not among the cluster's configurations");
    };
    let sees_it_up =
        |guard: &Status| guard.routes.iter().any(|status| status.name == *route && status.healthy);
    let is_reached =
        |guard: &Status| guard.cluster.iter().all(|cluster| cluster.reachable == Some(true));
    let twin = model::twin_state::TwinState::of(cluster, &key);
    // The rules that stay in place for a cold start never match a person, so that dry run goes to
    // the original.
    let is_twinned = has_condition(entry)
        && twin.as_ref().is_none_or(|twin| twin.in_force().rules.within.is_none());
    let path = twin.map_or(Path::Nowhere, |twin| twin.path(&entry.name));
    let fails_open = if is_twinned { path == Path::Direct } else { entry.fails_open() };
    if !entry.matcher().meets(Some(&subject.resource), subject.operation) {
        Err("its webhook no longer covers such requests")
    } else if is_twinned
        && (path == Path::Nowhere || path == Path::Guard && !guards.iter().any(is_reached))
    {
        Err("critical requests skip its webhook now, since no guard serves its fail-open copy")
    } else if fails_open && !guards.iter().any(sees_it_up) {
        Err("its webhook fails open, and no guard sees it up")
    } else {
        Ok(entry)
    }
}
