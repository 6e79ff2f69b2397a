//! What `release` does beside the plan: finding what is ours, and the guard's own objects.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::DeleteParams;

use super::{Error, REACTION, Session};
use crate::admission::Phase;
use crate::controller::authority;
use crate::k8s::{ApiError, within};
use crate::model::annotations::{
    self, CANARY, COVERAGE, Canary, INLINED, RELEASED, SHARED, SKIP, WITNESS,
};
use crate::model::conditions::has_condition;
use crate::model::coverage::{Coverage, names};
use crate::model::installation::Installation;
use crate::model::standby::{Shared, Witnesses};
use crate::model::twin_state::Mode;
use crate::model::{Configuration, Key};
use crate::plan::{self, Action, Desired, Intent, Skip, Write};

impl Session {
    pub fn release(&self, keys: impl IntoIterator<Item = Key>, skip: Skip) -> Desired {
        let intents = keys.into_iter().map(|key| (key, Intent::Release(skip))).collect();
        Desired { intents, ..Desired::default() }
    }

    /// Every configuration that has a twin, a condition or an annotation of ours; with `guard`, only those that are that guard's.
    pub fn touched(&self, guard: Option<&str>) -> BTreeSet<Key> {
        let is_touched = |live: &Configuration| {
            [SKIP, RELEASED, INLINED].iter().any(|name| live.annotations.contains_key(*name))
                || live.entries.iter().any(has_condition)
        };
        let touched = annotations::originals(&self.cluster)
            .filter(|live| is_touched(live))
            .map(|live| live.key.clone());
        let is_its = |key: &Key| guard.is_none_or(|guard| self.belongs_to(guard, key));
        touched.chain(annotations::twinned(&self.cluster)).filter(is_its).collect()
    }

    fn belongs_to(&self, guard: &str, key: &Key) -> bool {
        let twin_state = self.twin_state(key);
        if let Some(holder) = twin_state.as_ref().and_then(|state| state.guard.as_ref()) {
            return holder == guard;
        }
        let pair = [key, &annotations::twin_key(key)].map(|key| self.cluster.get(key));
        let mut asked = pair
            .into_iter()
            .flatten()
            .flat_map(|live| &live.entries)
            .flat_map(Installation::all_in);
        let canary = self.cluster.get(&Canary::key(guard));
        let listed = canary.and_then(|live| annotations::read::<Canary>(live, CANARY).ok());
        let coverage = canary.and_then(|live| annotations::read::<Coverage>(live, COVERAGE).ok());
        let is_covered = |mode: Option<_>| mode.is_some_and(|mode| mode != Mode::Observe);
        asked.any(|installation| installation.guard == guard)
            || listed.is_some_and(|canary| canary.protects.iter().any(|item| names(item, &key.name)))
            // A twin from `rescue` that discovery never adopted is not the guard's.
            || twin_state.is_none() && coverage.is_some_and(|coverage| is_covered(coverage.mode(&key.name)))
    }

    /// Notes on each canary whether these are released, where no owner's sync can remove it.
    pub async fn note_released(
        &mut self,
        keys: &[Key],
        is_released: bool,
    ) -> Result<Vec<Write>, Error> {
        let names = BTreeSet::from_iter(keys.iter().map(Key::to_string));
        let change = |live: &Configuration| {
            let shared = annotations::read::<Shared>(live, SHARED).ok()?;
            let released =
                if is_released { &shared.released | &names } else { &shared.released - &names };
            if released == shared.released {
                return None;
            }
            let mut object = live.clone();
            annotations::write(&mut object, SHARED, &Shared { released, ..shared });
            Some(Write { action: Action::Update, object, summary: "the list of what is released" })
        };
        self.change_each(change).await
    }

    /// Tells running guards to stop protecting.
    pub async fn stop_guards(&mut self, guard: Option<&str>) -> Result<(), Error> {
        let stand_down = |live: &Configuration| {
            if !is_of(guard, live) {
                return None;
            }
            let canary = annotations::read::<Canary>(live, CANARY).ok()?;
            let object = plan::canary::object(
                &Canary { released: true, ..canary },
                Some(live),
                live.ca_bundle(),
            )?;
            plan::canary::write(object, Some(live))
        };
        if !self.is_dry_run && !self.change_each(stand_down).await?.is_empty() {
            tokio::time::sleep(REACTION).await;
        }
        Ok(())
    }

    /// False where there is none, or it is someone else's.
    pub async fn delete_ca(&self, namespace: &str, guard: &str) -> Result<bool, ApiError> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let name = authority::secret_name(guard);
        let is_ours = within(10, secrets.get_opt(&name)).await?.iter().any(authority::is_ours);
        if is_ours {
            let params = DeleteParams { dry_run: self.is_dry_run, ..DeleteParams::default() };
            within(30, secrets.delete(&name, &params)).await?;
        }
        Ok(is_ours)
    }

    /// The witnesses, then the canaries.
    pub async fn delete_canaries(&mut self, guard: Option<&str>) -> Result<Vec<Write>, Error> {
        let mut made = Vec::new();
        for (role, summary) in [
            (WITNESS, "the witnesses, for test calls to webhooks"),
            (CANARY, "the canary, for test calls to the guard"),
        ] {
            let delete = |live: &Configuration| {
                let is_target = annotations::role(live) == Some(role) && is_of(guard, live);
                is_target.then(|| Write { action: Action::Delete, object: live.clone(), summary })
            };
            made.extend(self.change_each(delete).await?);
        }
        Ok(made)
    }

    /// What has come back since `desired` was reached, as where a guard started meanwhile.
    pub fn leftovers(&self, desired: &Desired, guard: Option<&str>) -> BTreeSet<Key> {
        let mut desired = desired.clone();
        desired.intents.extend(self.release(self.touched(guard), Skip::Clear).intents);
        let writes =
            plan::simulate(&self.cluster, &desired).0.into_iter().map(|write| write.object.key);
        let is_own = |live: &Configuration| {
            matches!(annotations::role(live), Some(CANARY | WITNESS)) && is_of(guard, live)
        };
        writes
            .chain(self.cluster.values().filter(|live| is_own(live)).map(|live| live.key.clone()))
            .collect()
    }
}

/// Whether this canary or witness configuration is that guard's. The name decides, because someone
/// may have removed the annotation.
fn is_of(guard: Option<&str>, live: &Configuration) -> bool {
    guard.is_none_or(|guard| {
        live.key == Canary::key(guard)
            || Phase::BOTH.iter().any(|phase| live.key == Witnesses::key(guard, *phase))
    })
}
