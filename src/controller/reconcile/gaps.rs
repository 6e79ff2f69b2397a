//! The spans in which requests may skip a webhook or a policy where the guard does not see them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::evidence::Evidence;
use super::{Inputs, TwinStates};
use crate::audit::record::earlier;
use crate::controller::status::OpenGaps;
use crate::model::stage::Path;
use crate::model::twin_entry::original_name;
use crate::model::{Key, Route, annotations};

/// By configuration: when its gap began, and when it was last seen open.
#[derive(Default)]
pub struct Gaps(BTreeMap<String, (Timestamp, Instant)>);

/// The recorder looks once a second, so a shorter gap is held open for it.
const HELD: Duration = Duration::from_secs(2);

impl Gaps {
    pub fn observe(
        &mut self,
        inputs: &Inputs<'_>,
        twin_states: &TwinStates,
        evidence: &BTreeMap<Key, BTreeMap<String, Evidence>>,
        routes: &[Route],
    ) -> OpenGaps {
        let Inputs { configurations: cluster, published, now, wall_clock, .. } = inputs;
        self.0.retain(|_, (_, seen)| *now < *seen + HELD);
        for (key, twin_state) in twin_states {
            let mut open = |since: Instant| {
                let since = earlier(*wall_clock, now.saturating_duration_since(since));
                self.0.entry(key.name.clone()).or_insert((since, *now)).1 = *now;
            };
            for part in
                cluster.get(&annotations::twin_key(key)).iter().flat_map(|twin| &twin.entries)
            {
                let failed_open = published.suspicions.failed_open(key.phase, &part.name);
                failed_open
                    .filter(|span| *now < span.end + HELD)
                    .into_iter()
                    .for_each(|span| open(span.start));

                let name = original_name(&part.name);
                let faulty = evidence
                    .get(key)
                    .and_then(|all| all.get(name))
                    .filter(|entry| entry.health.is_faulty() && entry.guard_only_failure.is_none());
                if let Some(first_failure) = faulty.and_then(|entry| entry.probes_fail_since)
                    && twin_state.path(name) == Path::Direct
                {
                    let route = routes.iter().find(|route| route.name == key.route_name(name));
                    let last_good =
                        route.and_then(|route| first_failure.checked_sub(route.probe.interval));
                    open(last_good.unwrap_or(first_failure));
                }
            }
        }
        let copies = inputs.watched.policies.iter().filter(|(_, policy)| policy.has_wide_copy());
        OpenGaps {
            failed_open: self.0.iter().map(|(name, (since, _))| (name.clone(), *since)).collect(),
            copied: copies
                .map(|(kind, policy)| format!("{kind} {}", policy.metadata.name))
                .collect(),
        }
    }
}
