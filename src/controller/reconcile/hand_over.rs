//! Before a replica exits, it makes every entry direct, once. Any replica that is left switches them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Inputs, TwinStates};
use crate::model::stage::Stage;
use crate::model::twin_state::{Maker, TwinState};
use crate::model::{Key, annotations};
use crate::plan::{self, Actor, Current, Facts, Intent, TwinSpec};

#[derive(Default)]
pub struct HandOver {
    switched: BTreeSet<Key>,
    last_write: Option<Instant>,
}

/// Time for this replica's watch, and every apiserver, to see its last write.
const SETTLING: Duration = Duration::from_secs(1);

impl HandOver {
    /// Replaces the intents of a replica that is stopping, and says whether it may exit.
    pub fn plan(
        &mut self,
        inputs: &Inputs<'_>,
        twin_states: &TwinStates,
        intents: &mut BTreeMap<Key, Intent>,
    ) -> bool {
        let Inputs { writes, now, .. } = inputs;
        for twin in &writes.written {
            let Some(key) = annotations::original_key(twin) else { continue };
            self.last_write = Some(*now);
            if inputs.is_stopping
                && TwinState::read(twin).is_ok_and(|twin_state| !twin_state.calls_guard())
            {
                self.switched.insert(key);
            }
        }
        if !inputs.is_stopping {
            return false;
        }
        intents.values_mut().for_each(|intent| *intent = Intent::Keep);
        let mut is_done =
            writes.in_flight.is_empty() && self.last_write.is_none_or(|at| *now >= at + SETTLING);
        for (key, twin_state) in twin_states {
            let may_switch =
                twin_state.made_by == Maker::Guard && twin_state.position.stage != Stage::Split;
            if may_switch && twin_state.calls_guard() && !self.switched.contains(key) {
                let facts = Facts {
                    actor: Actor::StoppingReplica,
                    ..Facts::new(twin_state.settings.mode, BTreeMap::new())
                };
                let next = plan::step(&Current::new(Some(twin_state), *now), &facts, *now);
                intents.insert(
                    key.clone(),
                    Intent::Protect(Arc::new(TwinSpec::moving(twin_state.clone(), next.position))),
                );
                is_done = false;
            }
        }
        is_done
    }
}
