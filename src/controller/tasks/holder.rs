//! Keeps the admission policies that hold the condition against owners who keep removing it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::timeout;

use super::Context;
use crate::admission::Phase;
use crate::k8s::{ApiError, policies};
use crate::plan::hold;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hold {
    /// The API version of mutating admission policies, if the cluster serves them.
    pub version: Option<&'static str>,
    pub configurations: BTreeMap<Phase, BTreeSet<String>>,
    /// Counts removals that the policy did not prevent. Someone may have deleted the policy, so
    /// each one has it written again.
    pub lapses: u64,
}

const RETRY: Duration = Duration::from_secs(60);

impl Context {
    pub(super) async fn hold_conditions(mut self) -> Infallible {
        let mut written = BTreeSet::new();
        loop {
            let hold = self.requests.borrow().hold.clone();
            let error = self.write_policies(&hold, &mut written).await.err();
            self.published.send_if_modified(|published| {
                std::mem::replace(&mut published.hold_error, error.clone()) != error
            });
            let change = self.wait_for(|requests| (requests.hold != hold).then_some(()));
            let _ = timeout(if error.is_some() { RETRY } else { Duration::MAX }, change).await;
        }
    }

    /// `written` has the phases for which this replica has made a policy, and so may have to delete one.
    async fn write_policies(
        &self,
        hold: &Hold,
        written: &mut BTreeSet<Phase>,
    ) -> Result<(), ApiError> {
        let Some(version) = hold.version else { return Ok(()) };
        let guard = &self.cluster.name;
        for phase in Phase::BOTH {
            let name = hold::name(guard, phase);
            if let Some(configurations) = hold.configurations.get(&phase) {
                written.insert(phase);
                policies::apply(
                    &self.client,
                    (version, &name),
                    hold::specs(guard, phase, configurations),
                )
                .await?;
            } else if written.contains(&phase) {
                policies::delete(&self.client, (version, &name), false).await?;
                written.remove(&phase);
            }
        }
        Ok(())
    }
}
