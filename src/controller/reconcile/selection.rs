//! Which configurations the guard covers, and in which mode: by name, by pattern, or by discovery.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Inputs, Records};
use crate::analysis::{self, Cycle, Survey, rings};
use crate::config::Cluster;
use crate::model::annotations;
use crate::model::conditions::{self, RENDERED};
use crate::model::coverage::{Coverage, names};
use crate::model::installation::Installation;
use crate::model::objects::Namespace;
use crate::model::record::{Maker, Mode, Record};
use crate::model::{Configuration, Configurations, Key, ServiceRef, Snapshot, inline};
use crate::policy::Installed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub mode: Mode,
    /// Why discovery did not give it the mode that the config asks for.
    pub note: Option<&'static str>,
    /// It cannot be judged yet, so it is neither protected nor released.
    pub is_undecided: bool,
}

pub type Choices = BTreeMap<Key, Choice>;

/// The last analysis, with its inputs. It is too slow to repeat on every pass.
#[derive(Default)]
pub struct Surveyed {
    of: Option<(Snapshot, Vec<Arc<Namespace>>, Coverage)>,
    pub survey: Survey,
    /// The Services in rings for which a ClusterRoleBinding vouches.
    pub bound: BTreeSet<String>,
    /// Those that are left although the guard runs.
    pub cycles: Vec<Cycle>,
}

const HARMLESS: &str = "it cannot block or stall critical requests";
const RENDERED_FOR_US: &str =
    "the config does not protect it, but what was rendered for it relies on this guard";

/// Other people's configurations, with whatever `inline` did undone.
pub fn originals(cluster: &Configurations) -> Configurations {
    let restored = |live: &Configuration| {
        let record = Record::of(cluster, &live.key);
        (live.key.clone(), Arc::new(inline::restore(live, record.as_ref()).original))
    };
    annotations::originals(cluster).map(restored).collect()
}

pub fn choose(inputs: &Inputs<'_>, originals: &Configurations, surveyed: &Surveyed) -> Choices {
    let cluster = &inputs.config.cluster;
    let plain = |mode| Choice { mode, note: None, is_undecided: false };
    let exact = cluster.protect.iter().filter(|protect| !protect.name.ends_with('*'));
    let mut choices: Choices =
        exact.flat_map(|it| Key::both(&it.name).map(|key| (key, plain(it.mode)))).collect();
    let is_undecided = surveyed.of.is_none();
    for Configuration { key, .. } in originals.values().map(Arc::as_ref) {
        let discovered = cluster.discovers(&key.name).map(|mode| match mode {
            Mode::Observe => plain(mode),
            _ if is_undecided || surveyed.survey.risky.contains(key) => {
                Choice { is_undecided, ..plain(mode) }
            }
            _ => Choice { note: Some(HARMLESS), ..plain(Mode::Observe) },
        });
        let listed =
            cluster.listed(&key.name).map(|protect| Choice { is_undecided, ..plain(protect.mode) });
        choices.extend(listed.or(discovered).map(|choice| (key.clone(), choice)));
    }
    for live in originals.values().filter(|live| relies_on_this_guard(inputs, live)) {
        if choices.get(&live.key).is_none_or(|it| it.mode == Mode::Observe) {
            choices.insert(
                live.key.clone(),
                Choice { note: Some(RENDERED_FOR_US), ..plain(Mode::Standby) },
            );
        }
    }
    choices
}

/// The twins that this guard answers for.
pub fn own_records(inputs: &Inputs<'_>, choices: &Choices) -> Records {
    let cluster = &inputs.configurations;
    let is_own = |key: &Key, record: &Record| match record.made_by {
        Maker::Guard => record.guard.as_ref() == Some(&inputs.config.cluster.name),
        Maker::Rescue | Maker::Render => {
            choices.get(key).is_some_and(|it| it.mode != Mode::Observe && !it.is_undecided)
        }
    };
    let own = |key| {
        Record::of(cluster, &key).filter(|record| is_own(&key, record)).map(|record| (key, record))
    };
    annotations::twinned(cluster).filter_map(own).collect()
}

/// Critical requests would skip it for good, if the guard only observed it.
fn relies_on_this_guard(inputs: &Inputs<'_>, live: &Configuration) -> bool {
    let cluster = &inputs.config.cluster;
    let twin =
        Record::of(&inputs.configurations, &live.key).filter(|it| it.made_by == Maker::Render);
    cluster.advertise.is_some()
        && (Installation::is_asked_about(live, RENDERED, &cluster.name)
            || twin.is_some_and(|it| it.settings.address == cluster.address()))
}

pub fn unmatched_patterns<'a>(
    cluster: &'a Cluster,
    originals: &'a Configurations,
) -> impl Iterator<Item = &'a str> {
    let patterns = cluster.protect.iter().map(|it| it.name.as_str()).filter(|it| it.ends_with('*'));
    patterns.filter(|pattern| !originals.keys().any(|key| names(pattern, &key.name)))
}

impl Surveyed {
    pub fn update(
        &mut self,
        inputs: &Inputs<'_>,
        originals: &Configurations,
        installed: &Installed,
    ) {
        let Some(namespaces) = &inputs.watched.namespaces else { return *self = Self::default() };
        let coverage = inputs.config.coverage();
        let bare = |live: &Configuration| {
            let mut bare = Configuration {
                entries: live.entries.clone(),
                ..Configuration::new(live.key.clone())
            };
            bare.entries.iter_mut().for_each(conditions::remove_conditions);
            (live.key.clone(), Arc::new(bare))
        };
        let configurations: Configurations =
            originals.values().map(Arc::as_ref).map(bare).collect();
        let is_current = self.of.as_ref().is_some_and(|(snapshot, last, covered)| {
            // Selectors see nothing of a namespace but its labels.
            let is_same = |(a, b): (&Arc<Namespace>, &Arc<Namespace>)| {
                Arc::ptr_eq(a, b) || a.metadata.labels == b.metadata.labels
            };
            (&snapshot.configurations, snapshot.recorded.as_ref(), covered)
                == (&configurations, Some(installed), &coverage)
                && last.len() == namespaces.len()
                && last.iter().zip(namespaces).all(is_same)
        });
        if !is_current {
            let snapshot = Snapshot {
                is_live: true,
                configurations,
                namespaces: namespaces
                    .iter()
                    .map(|it| (it.metadata.name.clone(), (**it).clone()))
                    .collect(),
                platforms: installed.platforms.clone(),
                recorded: Some(installed.clone()),
                ..Snapshot::default()
            };
            self.survey = Survey::of(&snapshot, &coverage);
            self.of = Some((snapshot, namespaces.clone(), coverage));
        }
        let bound = self.bound(inputs);
        if let Some((snapshot, _, coverage)) = &self.of
            && (!is_current || bound != self.bound)
        {
            // Without discovery, the webhooks that are not named are none of this guard's business.
            let discovers = coverage.discover.as_ref().is_some_and(|it| it.mode != Mode::Observe);
            self.cycles = if discovers {
                analysis::cycles_left(snapshot, coverage, &self.survey, &bound)
            } else {
                Vec::new()
            };
        }
        self.bound = bound;
    }

    fn bound(&self, Inputs { services, watched, .. }: &Inputs<'_>) -> BTreeSet<String> {
        let is_bound = |reference: &&ServiceRef| {
            let workloads = watched.workloads.iter().map(Arc::as_ref);
            services.get(reference).is_some_and(|it| {
                rings::is_bound(reference, it, workloads, &watched.bound_accounts)
            })
        };
        self.survey.rings.unvouched().filter(is_bound).map(ServiceRef::id).collect()
    }
}
