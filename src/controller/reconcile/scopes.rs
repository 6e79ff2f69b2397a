//! What is critical for each configuration: its rules, and the namespaces of the webhooks that it gates.

use std::collections::{BTreeMap, BTreeSet};

use super::selection::Choices;
use super::{Inputs, Records};
use crate::k8s::installation::OwnInstallation;
use crate::model::annotations::{Mode, Scope};
use crate::model::coverage::{self, PEERS};
use crate::model::installation::Installation;
use crate::model::{Configurations, Key};
use crate::policy::Installed;

pub struct Scopes {
    /// For each configuration that is more than observed.
    pub all: BTreeMap<Key, Scope>,
    /// Named webhooks' namespaces, of which only the apiserver can say whether they exist.
    pub doubtful: BTreeSet<String>,
    pub homes: BTreeSet<String>,
}

pub fn of(
    inputs: &Inputs<'_>,
    originals: &Configurations,
    (choices, records): (&Choices, &Records),
    installed: &Installed,
) -> Scopes {
    let coverage = inputs.config.coverage();
    let is_rescued = |it: &_| coverage::is_rescued(&inputs.configurations, it);
    let homes = coverage.homes(originals.values().map(|it| &**it), is_rescued);
    let has_service = |namespace: &String| {
        let listed = inputs.services.namespaces.get(namespace);
        listed.map(|it| it.as_ref().is_ok_and(|(services, _)| !services.is_empty()))
    };
    let exists = |namespace: &String| {
        if has_service(namespace)? {
            Some(true)
        } else {
            inputs.published.namespaces.get(namespace).copied()
        }
    };
    let scope = |key: &Key| {
        let stored = records.get(key).map(|record| &record.settings.scope);
        let rule = stored.and_then(|it| it.rules.list.iter().find(|rule| rule.name == PEERS));
        // A replica that has just started must not take away what another has seen.
        let was_critical =
            |name: &str| rule.iter().flat_map(|it| &it.namespaces).any(|it| it.names(name));
        let mut peers = originals.get(key).map(|it| homes.gated_by(it)).unwrap_or_default();
        peers.retain(|namespace| exists(namespace).unwrap_or_else(|| was_critical(namespace)));
        let rescued = stored.map(|it| it.rescued.clone()).unwrap_or_default();
        let installation = match &inputs.published.installation {
            // Otherwise a twin that is made again meanwhile would take the check off its condition.
            None | Some(OwnInstallation::Unknown) => {
                let asked = originals
                    .get(key)
                    .into_iter()
                    .flat_map(|it| &it.entries)
                    .flat_map(Installation::all_in);
                let mut known =
                    stored.and_then(|it| it.installation.clone()).into_iter().chain(asked);
                known.find(|it| it.guard == inputs.config.cluster.name)
            }
            Some(own) => own.in_force().cloned(),
        };
        let scope = coverage.scope(&key.name, installed, &peers);
        (key.clone(), Scope { per_entry: true, rescued, installation, ..scope })
    };
    let protected = choices.iter().filter(|(_, it)| it.mode != Mode::Observe);
    // A guard that only observes has no right to get namespaces, and no need.
    let may_ask = inputs.config.cluster.advertise.is_some();
    Scopes {
        all: protected.map(|(key, _)| scope(key)).collect(),
        doubtful: homes
            .namespaces()
            .filter(|it| may_ask && has_service(it) == Some(false))
            .cloned()
            .collect(),
        homes: homes.namespaces().cloned().collect(),
    }
}
