//! What a twin stores about itself. Later releases must go on reading it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::annotations::{self, Address, Inlined, TWIN_STATE, Unreadable};
use super::installation::{Installation, while_installed};
use super::stage::{Path, Position, Reason, Stage};
use super::{ClientConfig, Configuration, Configurations, Entry, Key, ServiceRef, migration};
use crate::policy::presets::Awaited;
use crate::policy::{Rule, Rules, allowance, cel, lifeline, waits};

/// A release that reads only format 1 would delete a lifeline, so it must leave these alone.
pub const FORMAT: u32 = 2;

/// By the original's key.
pub type TwinStates = BTreeMap<Key, TwinState>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TwinState {
    pub format: u32,
    pub made_by: Maker,
    /// The `cluster.name` of the guard that holds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<String>,
    /// Of two configs, the one with the greater stamp is the newer.
    pub stamp: i64,
    /// Part of the twin's path. Only calls that carry it can be critical.
    pub token: String,
    #[serde(flatten)]
    pub settings: Settings,
    /// Earlier rules, which the twin goes on covering until the original has the new ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retiring: Vec<Scope>,
    /// A copy of the original's annotation, in case its owner drops that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inlined: Option<Inlined>,
    /// Someone changed a `clientConfig` under `inline`, so `split` applies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inline_abandoned: bool,
    /// The config with this stamp no longer protects the original, so no replica may put the
    /// condition back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withdrawn: bool,
    #[serde(flatten)]
    pub position: Position,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Maker {
    Guard,
    Rescue,
    Render,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub mode: Mode,
    /// 30s, which bounds nothing, where no `maxWait` is set.
    pub max_wait_ms: u64,
    /// None where no guard is known.
    pub address: Option<Address>,
    /// What is critical.
    #[serde(flatten)]
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "Lifeline::is_unset")]
    pub lifeline: Lifeline,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Observe,
    #[default]
    Standby,
    Split,
    Inline,
}

/// A set of requests, for each entry of one configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Scope {
    /// Whether each entry's Service's namespace is critical for that entry.
    pub own_namespace: bool,
    #[serde(flatten)]
    pub rules: Rules,
    /// Namespaces that `rescue` made critical. A guard keeps them until the webhook has recovered.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub rescued: BTreeSet<String>,
    /// The rules of `rescue --allow` and `--everyone`, which a guard keeps just as long.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed: Vec<Rule>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub starting: Starting,
    /// If set, the scope applies only to these entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entries: Option<BTreeSet<String>>,
    /// Each entry's expression holds only the rules that the entry can meet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub per_entry: bool,
    /// Nothing is critical once this is uninstalled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installation: Option<Installation>,
    /// Rules that start to apply once a CNI is installed. Only `rescue` sets this, and its twins
    /// never call the guard, so only the CEL needs it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaited: Option<Awaited>,
    /// `rescue` made the rules with no `--config`, so a later run makes them anew.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_detected: bool,
}

/// By a webhook's Service that has no ready pod: the namespaces where controllers may start pods past it.
pub type Starting = BTreeMap<String, BTreeSet<String>>;

/// What stays in place while the webhook works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Lifeline {
    #[serde(flatten)]
    pub rules: Rules,
    /// The original's entries that have it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub entries: BTreeSet<String>,
    /// An admission policy copies the condition, and is switched off for whatever that covers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_copied: bool,
}

impl Lifeline {
    fn is_unset(&self) -> bool {
        *self == Self::default()
    }
}

impl TwinState {
    /// The result is always in today's format, whichever the twin stores.
    pub fn read(twin: &Configuration) -> Result<Self, Unreadable> {
        let text = annotations::text(twin, TWIN_STATE)?;
        match Self::parse(text)? {
            twin_state if twin_state.format == FORMAT => Ok(twin_state),
            _ => Self::parse(&migration::twin_state_from_format_1(text)?),
        }
    }

    /// Whether the twin stores its state in a format that [`Self::read`] has to migrate.
    pub fn is_outdated(twin: &Configuration) -> bool {
        let format = annotations::text(twin, TWIN_STATE).ok().and_then(annotations::format);
        format.is_some_and(|format| format < FORMAT)
    }

    fn parse(text: &str) -> Result<Self, Unreadable> {
        annotations::parse_versioned(text, FORMAT)
    }

    /// The state of the twin of `original`, if there is a twin and it can be read.
    pub fn of(cluster: &Configurations, original: &Key) -> Option<Self> {
        Self::read(cluster.get(&annotations::twin_key(original))?).ok()
    }

    /// Every state that can be read.
    pub fn all(cluster: &Configurations) -> TwinStates {
        let with_state = |key| Self::of(cluster, &key).map(|twin_state| (key, twin_state));
        annotations::twinned(cluster).filter_map(with_state).collect()
    }

    /// Whether the twin comes from `rescue NAME`, which opens the webhook's own namespace.
    pub fn is_rescued_by_name(&self) -> bool {
        self.made_by == Maker::Rescue && self.settings.scope.own_namespace
    }

    /// The requests that the original leaves to the twin at this stage.
    pub fn in_force(&self) -> Scope {
        let Settings { scope, lifeline, .. } = &self.settings;
        let narrowed = |rules: Rules| Scope {
            rules,
            per_entry: true,
            installation: scope.installation.clone(),
            ..Scope::default()
        };
        let entries = Some(lifeline.entries.clone());
        let rules = lifeline.rules.clone();
        match (self.position.stage, lifeline.is_copied) {
            (Stage::Resting, false) => Scope { entries, ..narrowed(rules) },
            (Stage::Resting, true) => Scope { entries, ..narrowed(lifeline::without_pods(rules)) },
            (Stage::Overriding, true) => narrowed(lifeline::without_pods(rules)),
            (Stage::Engaged, true) => Scope { starting: scope.starting.clone(), ..narrowed(rules) },
            _ => scope.clone(),
        }
    }

    /// Whom the twin calls for this entry of the original.
    pub fn path(&self, entry: &str) -> Path {
        let has_guard = self.settings.address.is_some();
        match (self.position.stage, self.position.marks.get(entry)) {
            (Stage::Split, _) if has_guard => Path::Guard,
            (Stage::Split | Stage::Skipped, _) => Path::Nowhere,
            (_, Some(mark)) if has_guard => mark.path,
            _ => Path::Direct,
        }
    }

    pub fn calls_guard(&self) -> bool {
        let is_split = self.position.stage == Stage::Split && self.settings.address.is_some();
        is_split || self.position.marks.keys().any(|entry| self.path(entry) == Path::Guard)
    }

    /// Whether the time budget may shorten all of this entry's requests, and not only the lifeline's.
    pub fn is_budgeted(&self, entry: &str) -> bool {
        let reason = self.position.marks.get(entry).map(|mark| mark.reason);
        matches!(self.position.stage, Stage::Split | Stage::Rescued)
            || reason == Some(Reason::Failing)
    }

    /// Nothing is left for the twin to do, so the conditions are on their way out.
    pub fn is_stepping_back(&self) -> bool {
        self.position.stage == Stage::Resting && self.settings.lifeline.entries.is_empty()
    }
}

impl Settings {
    pub fn max_wait(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.max_wait_ms)).filter(|wait| *wait < waits::MAX_TIMEOUT)
    }
}

impl Scope {
    pub fn is_for(&self, entry: &Entry) -> bool {
        self.entries.as_ref().is_none_or(|names| names.contains(&entry.name))
    }

    /// Whether `rescue` has added to it.
    pub fn is_widened(&self) -> bool {
        !self.rescued.is_empty() || !self.allowed.is_empty()
    }

    pub fn end_rescue(&mut self) {
        self.rescued.clear();
        self.allowed.clear();
    }

    /// Whether it covers only the requests that a cold start needs.
    pub fn is_lifeline(&self) -> bool {
        self.rules.within.is_some() && self.starting.is_empty()
    }

    /// True for the requests that are critical at this entry.
    pub fn cel_for(&self, entry: &Entry) -> String {
        while_installed(self.rules_cel_for(entry), self.installation.as_ref())
    }

    pub fn rules_cel_for(&self, entry: &Entry) -> String {
        let compiled = |rules: &Rules| match self.per_entry.then(|| entry.matcher()) {
            Some(matcher) => cel::critical_among(rules, |resource, op| matcher.meets(resource, op)),
            None => cel::critical(rules),
        };
        let now = compiled(&self.rules_for(&entry.client_config));
        let Some(Awaited { namespace, account, rules }) = &self.awaited else { return now };
        let is_bound = cel::may_patch_node_status(namespace, account);
        format!("({now}) ||\n({}) && {is_bound}", compiled(rules))
    }

    /// Whether a rule of its own already names this namespace as a whole.
    pub fn covers(&self, namespace: &str) -> bool {
        let is_whole = |rule: &&Rule| {
            [&rule.users, &rule.groups, &rule.resources, &rule.operations]
                .iter()
                .all(|list| list.is_none())
        };
        self.rules
            .list
            .iter()
            .filter(is_whole)
            .flat_map(|rule| &rule.namespaces)
            .any(|pattern| pattern.matches(namespace))
    }

    /// The namespaces of this webhook's Services, but for those that are critical already, or never can be.
    pub fn uncovered_namespaces(&self, original: &Configuration) -> BTreeSet<String> {
        let services = original.entries.iter().flat_map(|entry| &entry.client_config.service);
        let webhook_namespaces = services.map(|service| service.namespace.clone());
        webhook_namespaces
            .filter(|namespace| {
                !self.own_namespace && namespace != "default" && !self.covers(namespace)
            })
            .collect()
    }

    pub fn rules_for(&self, webhook: &ClientConfig) -> Rules {
        let service = webhook.service.as_ref();
        let own = match service {
            Some(service) if self.own_namespace => {
                Rule::for_namespace("webhook-namespace", &service.namespace)
            }
            _ => None,
        };
        let starting = service.and_then(|service| self.starting.get(&ServiceRef::id(service)));
        let starting = lifeline::webhook_start(starting.into_iter().flatten().map(String::as_str));
        let rescued =
            Rule::for_namespaces("rescued-namespaces", self.rescued.iter().map(String::as_str));
        let mut rules = self.rules.clone();
        [own, rescued, starting].into_iter().flatten().for_each(|rule| rules.add(rule));
        rules.list.extend(self.allowed.iter().cloned());
        if allowance::is_everyone(&self.allowed) {
            rules.except.clear();
        }
        rules
    }
}
