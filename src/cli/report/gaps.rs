//! The critical objects that were made while nothing was recorded. Only their metadata is read.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use kube::Client;
use serde_json::Value;

use crate::admission::{Envelope, Operation};
use crate::audit::report::{Gap, GapKind, Made};
use crate::k8s::raw;
use crate::model::annotations;
use crate::model::coverage::Coverage;
use crate::model::record::{Mode, Record};
use crate::model::{Configurations, Entry};
use crate::policy::{Installed, Rules};

/// What can run code or grant rights. Secrets are left out, since the right to list them reads them.
const NAMESPACED: [&str; 11] = [
    "pods",
    "daemonsets.apps",
    "deployments.apps",
    "statefulsets.apps",
    "jobs.batch",
    "cronjobs.batch",
    "configmaps",
    "services",
    "serviceaccounts",
    "roles.rbac.authorization.k8s.io",
    "rolebindings.rbac.authorization.k8s.io",
];
const AT_ONCE: usize = 8;

pub async fn list_objects(client: &Client, cluster: &Configurations, gaps: &mut [Gap]) {
    // Before the record, that would be the whole cluster.
    let mut gaps = Vec::from_iter(gaps.iter_mut().filter(|gap| gap.kind != GapKind::BeforeRecord));
    if gaps.is_empty() {
        return;
    }
    let namespaces = match raw::list_metadata(client, &raw::collection("namespaces", "")).await {
        Ok(all) => {
            Vec::from_iter(all.iter().filter_map(|it| it["name"].as_str()).map(str::to_owned))
        }
        Err(error) => {
            for gap in gaps.iter_mut() {
                gap.unlisted.push(format!("namespaces other than kube-system: {error}"))
            }
            vec!["kube-system".into()]
        }
    };
    let wanted = Vec::from_iter(gaps.iter().map(|gap| collections(gap, cluster, &namespaces)));
    let list = async |it: &(&'static str, String)| {
        (it.clone(), raw::list_metadata(client, &raw::collection(it.0, &it.1)).await)
    };
    let listed: BTreeMap<_, _> =
        stream::iter(wanted.iter().flatten().unique()).map(list).buffered(AT_ONCE).collect().await;
    for (gap, wanted) in gaps.into_iter().zip(wanted) {
        for ((resource, namespace), result) in listed.iter().filter(|(it, _)| wanted.contains(it)) {
            let made = |it: &Value| {
                let name = it["name"].as_str()?.into();
                let created = it["creationTimestamp"].as_str()?.parse().ok()?;
                gap.holds(created).then(|| Made {
                    resource: (*resource).into(),
                    namespace: namespace.clone(),
                    name,
                    created,
                })
            };
            match result {
                Ok(all) => gap.objects.extend(Vec::from_iter(all.iter().filter_map(made))),
                Err(error) => gap.unlisted.push(format!("{resource}: {error}")),
            }
        }
        gap.objects.sort_by_key(|it| it.created);
    }
}

/// Each resource and namespace in which a creation would have skipped one of the gap's webhooks.
fn collections(
    gap: &Gap,
    cluster: &Configurations,
    namespaces: &[String],
) -> BTreeSet<(&'static str, String)> {
    let (coverage, canary) = Coverage::stored(cluster).unzip();
    let installed = canary
        .map_or_else(Installed::default, |it| Installed { cnis: it.cnis, platforms: it.platforms });
    let mut entries = Vec::<(Option<&Entry>, Rules)>::new();
    for live in annotations::originals(cluster) {
        let name = &live.key.name;
        let twin = Record::of(cluster, &live.key);
        let is_covered = coverage
            .as_ref()
            .is_none_or(|it| it.mode(name).is_some_and(|mode| mode != Mode::Observe));
        if gap.webhook.as_ref().map_or(twin.is_some() || is_covered, |it| it == name) {
            let mut scope = twin.map_or_else(
                || coverage.clone().unwrap_or_default().scope(name, &installed, &BTreeSet::new()),
                |it| it.settings.scope,
            );
            scope.rescued.extend(gap.namespaces.clone());
            entries.extend(
                live.entries.iter().map(|it| (Some(it), scope.rules_for(&it.client_config))),
            );
        }
    }
    if entries.is_empty() {
        // The configuration is gone, so what it covered is unknown.
        entries.push((None, Coverage::default().scope("", &installed, &gap.namespaces).rules));
    }
    let mut wanted = BTreeSet::new();
    for (entry, rules) in entries {
        let meets = |resource: &&str| {
            entry.is_none_or(|it| it.matcher().meets(Some(resource), Operation::Create))
        };
        wanted.extend(meets(&"nodes").then(|| ("nodes", String::new())));
        for (resource, namespace) in
            NAMESPACED.into_iter().filter(meets).cartesian_product(namespaces)
        {
            let user = "system:serviceaccount:kube-system:daemon-set-controller";
            let is_critical = rules
                .classify(&Envelope::sample(user, Operation::Create, resource, namespace))
                .is_some();
            wanted.extend(is_critical.then(|| (resource, namespace.clone())));
        }
    }
    wanted
}
