//! Which configurations the guard covers, and in which mode: by name, by pattern, or by discovery.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Inputs;
use crate::analysis::{self, Cycle, Risk};
use crate::config::Cluster;
use crate::model::annotations::{self, Maker, Mode};
use crate::model::conditions::{self, RENDERED};
use crate::model::coverage::{Coverage, names};
use crate::model::installation::Installation;
use crate::model::objects::Namespace;
use crate::model::{Configuration, Configurations, Key, Snapshot, inline};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub mode: Mode,
    /// Why discovery did not give it the mode that the config asks for.
    pub note: Option<&'static str>,
    /// Discovery cannot judge it yet, so it is neither protected nor released.
    pub is_undecided: bool,
}

pub type Choices = BTreeMap<Key, Choice>;

/// The last analysis, with its inputs. It is too slow to repeat on every pass.
#[derive(Default)]
pub struct Risks {
    of: Option<(Configurations, Vec<Arc<Namespace>>, Coverage)>,
    found: BTreeMap<Key, Risk>,
    /// Those that are left although the guard runs.
    pub cycles: Vec<Cycle>,
}

const HARMLESS: &str = "it cannot block or stall critical requests";
const RENDERED_FOR_US: &str =
    "the config does not protect it, but what was rendered for it relies on this guard";
const ELECTIONS: &str = "it gates leader elections, which a hang would end before standby engaged";

/// Other people's configurations, with whatever `inline` did undone.
pub fn originals(cluster: &Configurations) -> Configurations {
    let restored = |live: &Configuration| {
        let record = annotations::record(cluster, &live.key);
        (live.key.clone(), Arc::new(inline::restore(live, record.as_ref()).original))
    };
    annotations::originals(cluster).map(restored).collect()
}

pub fn choose(inputs: &Inputs<'_>, originals: &Configurations, risks: &mut Risks) -> Choices {
    let cluster = &inputs.config.cluster;
    let plain = |mode| Choice { mode, note: None, is_undecided: false };
    let exact = cluster.protect.iter().filter(|protect| !protect.name.ends_with('*'));
    let mut choices: Choices =
        exact.flat_map(|it| Key::both(&it.name).map(|key| (key, plain(it.mode)))).collect();
    let protects = cluster.discover.as_ref().is_some_and(|it| it.mode != Mode::Observe);
    let namespaces = inputs.watched.namespaces.as_ref().filter(|_| protects);
    if !protects {
        *risks = Risks::default();
    }
    let found = namespaces.map(|it| risks.update(originals, it, inputs.config.coverage()));
    for Configuration { key, .. } in originals.values().map(Arc::as_ref) {
        let discovered =
            cluster.discovers(&key.name).map(|mode| match (mode, found.map(|it| it.get(key))) {
                (Mode::Observe, _) => plain(mode),
                (_, None) => Choice { is_undecided: true, ..plain(mode) },
                (_, Some(None)) => Choice { note: Some(HARMLESS), ..plain(Mode::Observe) },
                (Mode::Standby, Some(Some(Risk::Elections))) => {
                    Choice { note: Some(ELECTIONS), ..plain(Mode::Split) }
                }
                _ => plain(mode),
            });
        let listed = cluster.listed(&key.name).map(|protect| plain(protect.mode));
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

/// Critical requests would skip it for good, if the guard only observed it.
fn relies_on_this_guard(inputs: &Inputs<'_>, live: &Configuration) -> bool {
    let cluster = &inputs.config.cluster;
    let twin = annotations::record(&inputs.configurations, &live.key)
        .filter(|it| it.made_by == Maker::Render);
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

impl Risks {
    fn update(
        &mut self,
        originals: &Configurations,
        namespaces: &[Arc<Namespace>],
        coverage: Coverage,
    ) -> &BTreeMap<Key, Risk> {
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
        let is_current = self.of.as_ref().is_some_and(|last| {
            (&last.0, &last.2) == (&configurations, &coverage)
                && last.1.iter().map(Arc::as_ptr).eq(namespaces.iter().map(Arc::as_ptr))
        });
        if !is_current {
            let snapshot = Snapshot {
                is_live: true,
                configurations,
                namespaces: namespaces
                    .iter()
                    .map(|it| (it.metadata.name.clone(), (**it).clone()))
                    .collect(),
                ..Snapshot::default()
            };
            (self.found, self.cycles) = analysis::survey(&snapshot, &coverage);
            self.of = Some((snapshot.configurations, namespaces.to_vec(), coverage));
        }
        &self.found
    }
}
