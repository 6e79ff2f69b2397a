//! What each configuration could do to a cold start, by its rules and selectors alone.
//!
//! Other people's match conditions are assumed to match, and the guard's own are ignored.

use std::collections::{BTreeMap, BTreeSet};

use super::hook::{self, Hook};
use super::requests::Request;
use super::rings::Rings;
use super::{Context, Criteria, start};
use crate::admission::{Operation, Phase};
use crate::model::coverage::Coverage;
use crate::model::objects::Pod;
use crate::model::selector::{Labels, not_named};
use crate::model::twin_state::Lifeline;
use crate::model::{Key, Snapshot, timeouts};
use crate::policy::Installed;

#[derive(Default)]
pub struct Survey {
    /// Those that can block or stall a critical request, or keep a webhook from starting.
    pub risky: BTreeSet<Key>,
    /// Those that can block or stall a request of the lifeline.
    pub lifelines: BTreeMap<Key, Need>,
    pub rings: Rings,
    /// The namespaces whose pods are critical.
    pub critical_namespaces: BTreeSet<String>,
}

#[derive(Default)]
pub struct Need {
    pub entries: BTreeSet<String>,
    /// Where it can block the creation of the lifeline's pods.
    pod_namespaces: BTreeSet<String>,
}

impl Survey {
    pub fn of(snapshot: &Snapshot, coverage: &Coverage) -> Self {
        let criteria = Criteria { policy: coverage.policy.clone(), ..Criteria::default() };
        let context = Context::new(snapshot, &criteria);
        let hooks = Vec::from_iter(context.hooks.iter().filter(|hook| {
            !hook.is_twin && (!hook.is_platforms_own || coverage.named(&hook.object.name).is_some())
        }));
        Self {
            risky: risky(&context, &hooks),
            lifelines: lifelines(&context, &hooks, coverage),
            rings: Rings::of(snapshot, &hooks),
            critical_namespaces: context.critical_namespaces.clone(),
        }
    }

    /// What the twin of `key` should keep in place.
    pub fn lifeline(&self, coverage: &Coverage, key: &Key, installed: &Installed) -> Lifeline {
        let need = if coverage.wants_lifeline(&key.name) { self.lifelines.get(key) } else { None };
        Lifeline {
            rules: coverage.lifeline_rules(&key.name, installed),
            entries: need.map(|need| need.entries.clone()).unwrap_or_default(),
            is_copied: false,
        }
    }
}

impl Need {
    /// Says what a cold start lacks, and the cure, when the lifeline must leave out pods because an
    /// admission policy copies it.
    pub fn without_pods(&self) -> Option<String> {
        let exempt = not_named(&self.pod_namespaces);
        let cure = format!(
            "a policy copies the guard's match condition, so the guard cannot keep a way open for the pods that a cold start needs; add this to the matchExpressions of its namespaceSelector: {exempt}"
        );
        (!self.pod_namespaces.is_empty()).then_some(cure)
    }
}

/// The called entries that fail closed. If the caller would time out when they all hang, it is all
/// of them.
fn in_the_way<'a>(called: Vec<&'a Hook>, request: &Request) -> impl Iterator<Item = &'a Hook> {
    let (group, resource, _) = request.parts();
    let stalls = hook::wait(called.iter().copied()).total() > timeouts::budget((group, resource));
    called.into_iter().filter(move |hook| stalls || hook.fails_closed())
}

fn risky(context: &Context<'_>, hooks: &[&Hook]) -> BTreeSet<Key> {
    let snapshot = context.snapshot;
    let mut risky = BTreeSet::new();
    for request in &context.requests {
        let write = request.clone().into();
        let called = hooks.iter().copied().filter(|hook| hook.meets(snapshot, &write)).collect();
        risky.extend(in_the_way(called, request).map(Hook::key));
    }
    let webhook_namespaces =
        BTreeSet::from_iter(hooks.iter().filter_map(|hook| Some(&hook.service()?.namespace)));
    let writes = Vec::from_iter(
        webhook_namespaces
            .iter()
            .flat_map(|namespace| start::any_webhook(namespace, &Pod::default())),
    );
    for hook in hooks.iter().filter(|hook| hook.fails_closed()) {
        if !risky.contains(&hook.key()) && writes.iter().any(|write| hook.meets(snapshot, write)) {
            risky.insert(hook.key());
        }
    }
    risky
}

fn lifelines(context: &Context<'_>, hooks: &[&Hook], coverage: &Coverage) -> BTreeMap<Key, Need> {
    let snapshot = context.snapshot;
    let installed = &context.snapshot.installed;
    let usual = coverage.policy.lifeline(installed);
    let has_own_rules =
        |name: &&String| coverage.named(name).is_some_and(|named| named.critical.is_some());
    let names = hooks.iter().map(|hook| &hook.object.name).filter(has_own_rules);
    let own =
        BTreeMap::from_iter(names.map(|name| (name, coverage.lifeline_rules(name, installed))));
    // If the config names a webhook, assume that system pods may match its objectSelector.
    let selects_object = |hook: &Hook| {
        coverage.named(&hook.object.name).is_some()
            || hook.matcher.object_selector.matches(&Labels::new())
    };

    let mut needs = BTreeMap::<Key, Need>::new();
    for request in
        context.requests.iter().filter(|request| usual.classify(&request.envelope).is_some())
    {
        let envelope = &request.envelope;
        let is_called = |hook: &&Hook| hook.selects(snapshot, request) && selects_object(hook);
        for hook in in_the_way(hooks.iter().copied().filter(is_called).collect(), request) {
            if own.get(&hook.object.name).is_some_and(|rules| rules.classify(envelope).is_none()) {
                continue;
            }
            let need = needs.entry(hook.key()).or_default();
            need.entries.insert(hook.entry.name.clone());
            if (&*envelope.resource, envelope.operation) == ("pods", Operation::Create) {
                need.pod_namespaces.insert(envelope.namespace.clone());
            }
        }
    }
    // The twin's entries run after the original's, so twinning only some would change their order.
    for hook in hooks.iter().filter(|hook| hook.phase == Phase::Mutating) {
        if let Some(need) = needs.get_mut(&hook.key()) {
            need.entries.insert(hook.entry.name.clone());
        }
    }
    needs
}
