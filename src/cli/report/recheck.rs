//! `report --recheck`: a dry run for each live object, and an Event on those that the webhook objects to.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use serde::Deserialize;

use crate::admin::Status;
use crate::admin::replicas::Replica;
use crate::audit::live_recheck::{self, STILL_FAILING};
use crate::audit::record::{Record, is_silent};
use crate::audit::{Entry, Recheck, Subject};
use crate::cli::output::{complain, show_progress};
use crate::k8s::policies;
use crate::model::conditions::has_condition;
use crate::model::stage::Path;
use crate::model::standby::FallbackReason;
use crate::model::{self, Configurations, Key};

/// A webhook that is just back has a backlog of real work.
const AT_ONCE: usize = 4;

pub fn is_due(entry: &Entry, since: Timestamp) -> bool {
    entry.last >= since && live_recheck::applies_to(entry)
}

pub async fn run(
    client: &Client,
    (cluster, replicas): (&Configurations, &BTreeMap<String, Replica>),
    record: &Record,
    since: Timestamp,
) -> HashMap<Subject, Recheck> {
    let now = Timestamp::now();
    let has_ended = |id: &String| record.runs.iter().any(|run| run.id == *id && run.ended);
    let running =
        replicas.iter().filter(|(id, it)| !is_silent(it.heartbeat.seen, now) && !has_ended(id));
    let guards = Vec::from_iter(running.filter_map(|(_, it)| Status::deserialize(&it.status).ok()));
    let entries = record.runs.iter().flat_map(|run| &run.bypasses).filter(|it| is_due(it, since));
    let entries = Vec::from_iter(entries.sorted_by_key(|it| it.class).unique_by(|it| &it.subject));
    let is_copied = model::standby::Shared::all(cluster).any(|shared| {
        shared.fallbacks.iter().any(|it| it.reason == FallbackReason::ConditionCopied)
    });
    let copy_doubt = match policies::list(client).await {
        Ok(all) if all.iter().any(|(_, policy)| policy.has_copy_for_people()) => Some(
            "an admission policy has a copy of the guard's condition, so it did not judge the dry run",
        ),
        Err(_) if is_copied => {
            Some("an admission policy copies the guard's condition, and you may not list those")
        }
        _ => None,
    };
    let mut rechecked = HashMap::new();
    let mut failing = BTreeSet::new();
    let mut unraised = None;
    for (at, batch) in entries.chunks(AT_ONCE).enumerate() {
        show_progress(&format!("rechecking {} of {}", at * AT_ONCE + 1, entries.len()));
        // Each further dry run would only be one more bypass.
        let batch = Vec::from_iter(batch.iter().filter(|it| !failing.contains(&it.subject.route)));
        let asking = batch.iter().map(|it| {
            let webhook = webhook(&it.subject, cluster, &guards);
            live_recheck::ask(client, it, copy_doubt.map_or(webhook, Err))
        });
        for (entry, (recheck, flag)) in batch.iter().zip(join_all(asking).await) {
            if let Some(flag) = flag {
                unraised = unraised.or(flag.raise(client).await.err());
            }
            if recheck.detail.as_deref() == Some(STILL_FAILING) && !recheck.is_denial() {
                failing.insert(&entry.subject.route);
            } else {
                rechecked.insert(entry.subject.clone(), recheck);
            }
        }
    }
    show_progress("");
    failing.iter().for_each(|route| complain(&format!("what bypassed {route} was not rechecked, since {STILL_FAILING}; run this again once it is back")));
    if let Some(error) = &unraised {
        complain(&format!("an Event was not raised: {error}"));
    }
    rechecked
}

/// Its entry, or why the apiserver might admit a dry run without that entry's verdict.
fn webhook<'a>(
    subject: &Subject,
    cluster: &'a Configurations,
    guards: &[Status],
) -> Result<&'a model::Entry, &'static str> {
    let [name, phase, entry] = subject.route.split('/').collect_array().unwrap_or_default();
    let key = Key::both(name).into_iter().find(|key| key.phase.as_str() == phase);
    let found = key.and_then(|key| {
        Some((cluster.get(&key)?.entries.iter().find(|it| it.name == entry)?, key))
    });
    let Some((entry, key)) = found else {
        return Err("its webhook is not among the cluster's configurations");
    };
    let sees_it_up =
        |guard: &Status| guard.routes.iter().any(|it| it.name == subject.route && it.healthy);
    let is_reached = |guard: &Status| guard.cluster.iter().all(|it| it.reachable == Some(true));
    let twin = model::record::Record::of(cluster, &key);
    // A person's dry run is never in the lifeline, so it goes to the original.
    let is_twinned =
        has_condition(entry) && twin.as_ref().is_none_or(|it| it.in_force().rules.within.is_none());
    let path = twin.map_or(Path::Nowhere, |twin| twin.path(&entry.name));
    let fails_open = if is_twinned {
        path == Path::Direct
    } else {
        entry.failure_policy.as_deref() == Some("Ignore")
    };
    if !entry.matcher().meets(Some(&subject.resource), subject.operation) {
        Err("its webhook no longer covers such requests")
    } else if is_twinned
        && (path == Path::Nowhere || path == Path::Guard && !guards.iter().any(is_reached))
    {
        Err("critical requests skip its webhook now, since no guard serves the twin")
    } else if fails_open && !guards.iter().any(sees_it_up) {
        Err("its webhook fails open, and no guard sees it up")
    } else {
        Ok(entry)
    }
}
