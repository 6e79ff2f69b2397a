//! The critical objects that were made while nothing was recorded. Only their metadata is read.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use kube::Client;
use kube::api::ObjectMeta;

use crate::admission::{Envelope, Operation};
use crate::audit::report::{Gap, GapKind, GapObject};
use crate::k8s::{ApiError, api};
use crate::model::Configurations;
use crate::model::annotations;
use crate::model::coverage::Coverage;
use crate::model::matching::Matcher;
use crate::model::twin_state::{Mode, TwinState};
use crate::policy::{Installed, Patterns, Rules};
use crate::route_name::RouteName;

/// What can run code or grant rights. They are listed beside the kinds that an entry names.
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
const CREATOR: &str = "system:serviceaccount:kube-system:daemon-set-controller";
const AT_ONCE: usize = 8;

pub async fn list_objects(client: &Client, cluster: &Configurations, gaps: &mut [Gap]) {
    // Skip the time before the record began, since that would list the whole cluster.
    let mut gaps = Vec::from_iter(gaps.iter_mut().filter(|gap| gap.kind != GapKind::BeforeRecord));
    if gaps.is_empty() {
        return;
    }
    let namespaces = match api::namespace_names(client).await {
        Ok(names) => names,
        Err(error) => {
            for gap in gaps.iter_mut() {
                gap.has_failed_list = true;
                gap.unlisted.push(format!("namespaces other than kube-system: {error}"))
            }
            vec!["kube-system".into()]
        }
    };
    let wanted = Vec::from_iter(gaps.iter().map(|gap| collections(gap, cluster, &namespaces)));
    let list = async |collection: &Collection| {
        let (resource, namespace) = collection;
        let listing = async {
            api::list_metadata(&api::in_preferred_version(client, resource, namespace).await?).await
        };
        (collection.clone(), listing.await)
    };
    let distinct = wanted.iter().flat_map(|wanted| wanted.routes.keys()).unique();
    let listed: BTreeMap<_, _> = stream::iter(distinct).map(list).buffered(AT_ONCE).collect().await;
    for (gap, wanted) in gaps.into_iter().zip(wanted) {
        for (collection @ (resource, namespace), routes) in &wanted.routes {
            let made = |metadata: &ObjectMeta| {
                let name = metadata.name.clone()?;
                let created = metadata.creation_timestamp.as_ref()?.0;
                let resource = resource.clone();
                let namespace = namespace.clone();
                let routes = routes.clone();
                gap.holds(created).then_some(GapObject {
                    resource,
                    namespace,
                    name,
                    created,
                    routes,
                    recheck: None,
                })
            };
            match listed.get(collection) {
                Some(Ok(all)) => gap.objects.extend(Vec::from_iter(all.iter().filter_map(made))),
                // The cluster lacks that kind, or it has no namespaces.
                Some(Err(ApiError::NotFound(_))) | None => {}
                Some(Err(error)) => {
                    gap.unlisted.push(format!("{resource}: {error}"));
                    gap.has_failed_list = true;
                }
            }
        }
        gap.unlisted.extend(wanted.passed_over.iter().map(|line| (*line).to_owned()));
        gap.objects.sort_by_key(|object| object.created);
    }
}

/// A resource and a namespace.
type Collection = (String, String);

#[derive(Default)]
struct Wanted {
    /// The entries that a creation there may have skipped.
    routes: BTreeMap<Collection, Vec<RouteName>>,
    passed_over: BTreeSet<&'static str>,
}

const SECRETS: &str = "Secrets, since the right to list them reads them";
const OTHER_KINDS: &str =
    "every kind that a wildcard matches, but only those that can run code or grant rights";

/// Each resource and namespace in which a creation would have skipped one of the gap's webhooks.
fn collections(gap: &Gap, cluster: &Configurations, namespaces: &[String]) -> Wanted {
    let coverage = Coverage::stored(cluster).map(|(coverage, _)| coverage);
    // What was installed at the time is not known, and listing too much does no harm.
    let installed = Installed::everything();
    let mut entries = Vec::<(RouteName, Option<Matcher>, Rules)>::new();
    for live in annotations::originals(cluster) {
        let name = &live.key.name;
        let twin = TwinState::of(cluster, &live.key);
        let is_covered = coverage
            .as_ref()
            .is_none_or(|coverage| coverage.mode(name).is_some_and(|mode| mode != Mode::Observe));
        if gap.webhook.as_ref().map_or(twin.is_some() || is_covered, |webhook| webhook == name) {
            let mut scope = twin.map_or_else(
                || coverage.clone().unwrap_or_default().scope(name, &installed, &BTreeSet::new()),
                |twin| twin.settings.scope,
            );
            scope.rescued.extend(gap.namespaces.clone());
            scope.allowed.extend(gap.allowed.clone());
            // Nothing shows who made an object, so all that such a rule could have let in is listed.
            for rule in &mut scope.allowed {
                rule.users = Patterns::exactly([CREATOR]);
                rule.groups = None;
            }
            scope
                .rules
                .list
                .extend(scope.awaited.take().into_iter().flat_map(|awaited| awaited.rules.list));
            entries.extend(live.entries.iter().map(|entry| {
                let rules = scope.rules_for(&entry.client_config);
                (live.key.route_name(&entry.name), Some(entry.matcher()), rules)
            }));
        }
    }
    if entries.is_empty() {
        // The configuration is gone, so what it covered is unknown.
        let rules = Coverage::default().scope("", &installed, &gap.namespaces).rules;
        entries.push((gap.webhook.as_deref().unwrap_or_default().into(), None, rules));
    }
    let mut wanted = Wanted::default();
    for (route, matcher, rules) in entries {
        let meets = |resource: &str| {
            matcher.as_ref().is_none_or(|matcher| matcher.meets(Some(resource), Operation::Create))
        };
        let mut resources = BTreeSet::from(NAMESPACED.map(str::to_owned));
        for (group, resource) in matcher.iter().flat_map(Matcher::resources) {
            match (group, resource) {
                ("*", _) | (_, "*") => drop(wanted.passed_over.insert(OTHER_KINDS)),
                ("", "secrets") => {}
                ("", resource) => drop(resources.insert(resource.into())),
                (group, resource) => drop(resources.insert(format!("{resource}.{group}"))),
            }
        }
        wanted.passed_over.extend(meets("secrets").then_some(SECRETS));
        let is_critical = |(resource, namespace): &Collection| {
            rules
                .classify(&Envelope::sample(CREATOR, Operation::Create, resource, namespace))
                .is_some()
        };
        resources.retain(|resource| resource != "nodes" && meets(resource));
        let namespaced = resources.into_iter().cartesian_product(namespaces.iter().cloned());
        let nodes = meets("nodes").then(|| ("nodes".into(), String::new()));
        for collection in namespaced.filter(is_critical).chain(nodes) {
            wanted.routes.entry(collection).or_default().push(route.clone());
        }
    }
    wanted
}
