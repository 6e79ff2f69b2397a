//! One entry of a configuration, and whether the apiserver would call it for a request.

use itertools::Itertools;

use super::Diagnosis;
use super::requests::{Request, is_review};
use super::start::Write;
use crate::admission::Phase;
use crate::model::annotations::{self, TWIN_SUFFIX};
use crate::model::conditions::{self, is_guards};
use crate::model::installation::{Installation, while_installed};
use crate::model::matching::Matcher;
use crate::model::objects::Namespace;
use crate::model::selector::{Labels, Selector};
use crate::model::timeouts::Wait;
use crate::model::twin_state::Scope;
use crate::model::{
    CallTarget, Condition, Configuration, Entry, Key, Object, ServiceRef, Snapshot,
};
use crate::policy::builtin::NODE_MAINTENANCE;
use crate::policy::{Installed, Policy, Rules};
use crate::text::excerpt;

pub struct Hook {
    pub object: Object,
    pub phase: Phase,
    pub entry: Entry,
    pub matcher: Matcher,
    pub is_twin: bool,
    /// The webhook runs as part of the control plane, so a cold start never waits for it.
    pub is_platforms_own: bool,
    /// The requests that our own condition keeps away from it.
    excluded: Option<Rules>,
    /// The requests that the condition from `doctor -o patch` keeps away from it.
    exempt: Option<Rules>,
    selects_any: bool,
}

/// How long a request would wait if all these webhooks hung.
pub fn wait<'a>(hooks: impl IntoIterator<Item = &'a Hook>) -> Wait {
    Wait::of(hooks.into_iter().map(|hook| (hook.phase, &hook.entry)), u32::MAX)
}

/// Whether it matches some namespace, or may match one that was not read.
pub fn selects_any(snapshot: &Snapshot, selector: &Selector) -> bool {
    let is_selected = |(name, namespace): (&String, &Namespace)| {
        if snapshot.is_live {
            selector.matches(&namespace.metadata.labels)
        } else {
            selector.matches(&snapshot.labels_of(name))
        }
    };
    snapshot.is_live && !snapshot.has_all_namespaces
        || selector.matches(&snapshot.labels_of("default"))
        || snapshot.namespaces.iter().any(is_selected)
}

/// Takes a `namespaceSelector`, with the result of [`selects_any`] for it.
pub fn selects_namespace(
    snapshot: &Snapshot,
    (selector, selects_any): (&Selector, bool),
    request: &Request,
) -> bool {
    match (request.namespace_object.as_deref(), request.envelope.namespace.as_str()) {
        _ if request.is_anywhere => selects_any,
        // No namespaceSelector can exempt what is cluster-scoped.
        (None, "") => true,
        (Some(name), _) | (None, name) => selector.matches(&snapshot.labels_of(name)),
    }
}

/// The name of the match condition that `doctor -o patch` prints.
pub const EXEMPTION: &str = "exempt-cluster-components";

/// That condition for this entry. It exempts the requests that a selector cannot describe.
pub fn exemption_for(entry: &Entry, rules: &Rules) -> String {
    let scope = Scope { rules: exempt_identities(rules), per_entry: true, ..Scope::default() };
    conditions::excluding(&scope.rules_cel_for(entry))
}

/// Leaves people out, because no person may skip a working webhook permanently.
fn exempt_identities(rules: &Rules) -> Rules {
    let mut rules = rules.clone();
    rules.list.retain(|rule| {
        (rule.users.is_some() || rule.groups.is_some()) && rule.name != NODE_MAINTENANCE
    });
    rules
}

impl Hook {
    /// The entries of all configurations, both originals and twins.
    pub fn all(snapshot: &Snapshot, policy: &Policy) -> Vec<Self> {
        let twins =
            snapshot.configurations.values().filter(|c| annotations::original_key(c).is_some());
        let configurations = snapshot.originals().chain(twins.map(|twin| (**twin).clone()));
        // Without a twin there is no stored state, but the condition may still be the usual one.
        let rules = snapshot.rules(policy);
        let usual = [rules.clone(), policy.rules(&Installed::default())];
        let usual = usual.map(|rules| Scope { own_namespace: true, rules, ..Scope::default() });
        let short = usual.clone().map(|scope| Scope { per_entry: true, ..scope });
        let hooks = configurations.flat_map(|configuration| {
            let mut scopes = Vec::new();
            if let Some(twin_state) = snapshot.twin_state(&configuration.key) {
                scopes.extend([twin_state.in_force()].into_iter().chain(twin_state.retiring));
            }
            scopes.extend(usual.iter().chain(&short).cloned());
            let hook = |entry| Self::new(snapshot, &configuration, &entry, (&scopes, &rules));
            let is_twin = annotations::is_ours(&configuration);
            // Once its guard is uninstalled, a condition sends every request to the original and
            // none to the twin.
            let in_effect = |entry: &Entry| {
                let mut kept = entry.clone();
                kept.match_conditions.retain(|condition| {
                    !(is_guards(&condition.name) && snapshot.has_lapsed(&condition.expression))
                });
                (!is_twin || kept.match_conditions == entry.match_conditions).then_some(kept)
            };
            configuration.entries.iter().filter_map(in_effect).map(hook).collect::<Vec<_>>()
        });
        hooks.collect()
    }

    fn new(
        snapshot: &Snapshot,
        configuration: &Configuration,
        entry: &Entry,
        (scopes, rules): (&[Scope], &Rules),
    ) -> Self {
        let matcher = entry.matcher();
        let excluded = conditions::guard_conditions(entry).find_map(|live| {
            let installation = Installation::named_in(live);
            let is_it = |scope: &&Scope| {
                let covered = while_installed(scope.rules_cel_for(entry), installation.as_ref());
                conditions::excluding(&covered)
                    .split_whitespace()
                    .eq(conditions::unsigned(live).split_whitespace())
            };
            let scope = scopes.iter().find(is_it)?;
            let mut rules = scope.rules_for(&entry.client_config);
            let awaited = scope.awaited.iter();
            let bound = awaited
                .filter(|awaited| snapshot.installed.namespaces.contains(&awaited.namespace));
            rules.list.extend(bound.flat_map(|awaited| awaited.rules.list.clone()));
            Some(rules)
        });
        let selects_any = selects_any(snapshot, &matcher.namespace_selector);
        let is_exemption = |live: &&str| {
            live.split_whitespace().eq(exemption_for(entry, rules).split_whitespace())
        };
        let exempt =
            entry.condition(EXEMPTION).filter(is_exemption).map(|_| exempt_identities(rules));
        Self {
            object: (&configuration.key).into(),
            phase: configuration.key.phase,
            entry: entry.clone(),
            is_twin: annotations::is_ours(configuration),
            is_platforms_own: configuration.is_platforms_own(),
            matcher,
            excluded,
            exempt,
            selects_any,
        }
    }

    pub fn fails_closed(&self) -> bool {
        !self.entry.fails_open()
    }

    pub fn has_rules(&self) -> bool {
        !self.matcher.rules.is_empty()
    }

    /// Whether the guard's condition keeps all critical requests away, not only those that a cold
    /// start needs.
    pub fn is_protected(&self) -> bool {
        self.excluded.as_ref().is_some_and(|rules| rules.within.is_none())
    }

    pub fn key(&self) -> Key {
        Key { phase: self.phase, name: self.object.name.clone() }
    }

    /// The configuration to blame: a twin only stands in for its original.
    pub fn original(&self) -> Object {
        let name = &self.object.name;
        let original =
            if self.is_twin { name.strip_suffix(TWIN_SUFFIX).unwrap_or(name) } else { name };
        Object { name: original.to_owned(), ..self.object.clone() }
    }

    pub fn is(&self, target: &CallTarget) -> bool {
        self.entry.name == target.entry && self.object == target.object
    }

    pub(super) fn is_dead(&self, diagnoses: &[Diagnosis]) -> bool {
        diagnoses.iter().any(|diagnosis| diagnosis.is_dead && diagnosis.is_of(self))
    }

    pub fn service(&self) -> Option<&ServiceRef> {
        self.entry.client_config.service.as_ref()
    }

    /// Whether our own condition keeps the request away from it.
    pub fn excludes(&self, request: &Request) -> bool {
        self.excluded
            .iter()
            .chain(&self.exempt)
            .any(|rules| rules.classify(&request.envelope).is_some())
    }

    /// Whether it is called for the request, ignoring the object's labels and [`Self::undecided`].
    pub fn covers(&self, snapshot: &Snapshot, request: &Request) -> bool {
        self.selects(snapshot, request) && !self.excludes(request)
    }

    /// Whether its rules and selectors match the write. Match conditions are ignored.
    pub fn meets(&self, snapshot: &Snapshot, write: &Write) -> bool {
        self.matcher.object_selector.matches(&write.labels)
            && self.selects(snapshot, &write.request)
    }

    /// Whether its rules and its `namespaceSelector` match the request.
    pub fn selects(&self, snapshot: &Snapshot, request: &Request) -> bool {
        !(snapshot.installed.keeps_reviews_from_webhooks && is_review(&request.envelope.resource))
            && self.matcher.rules.iter().any(|rule| request.matches(rule))
            && selects_namespace(
                snapshot,
                (&self.matcher.namespace_selector, self.selects_any),
                request,
            )
    }

    pub fn gates(&self, snapshot: &Snapshot, request: &Request, labels: &Labels) -> bool {
        self.matcher.object_selector.matches(labels) && self.covers(snapshot, request)
    }

    /// The match conditions that we did not write, which can be decided only by evaluating their
    /// CEL.
    pub fn foreign_conditions(&self) -> impl Iterator<Item = &Condition> {
        let is_known = |name: &str| {
            is_guards(name) && (self.excluded.is_some() || self.is_twin)
                || name == EXEMPTION && self.exempt.is_some()
        };
        self.entry.match_conditions.iter().filter(move |condition| !is_known(&condition.name))
    }

    /// A line for each condition that may keep requests away. Doctor runs nobody's CEL.
    pub fn undecided(&self) -> Vec<String> {
        self.foreign_conditions().map(|condition| self.undecided_note(condition)).collect()
    }

    pub fn undecided_note(&self, Condition { name, expression, .. }: &Condition) -> String {
        let entry = &self.entry.name;
        let text = excerpt(&expression.split_whitespace().join(" "), 160);
        format!(
            "could not decide whether the matchCondition {name} of {entry} exempts them: {text}"
        )
    }

    pub fn shown(&self) -> String {
        format!("{} entry {}", self.phase.as_str(), self.entry.name)
    }
}
