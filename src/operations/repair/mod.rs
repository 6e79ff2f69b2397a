//! `repair`: mends a certificate that the apiserver does not trust, so that tenants work again too.

mod bundles;
mod restart;
mod secrets;

use std::time::Duration;

use kube::Client;

use super::doctor::{self, Dialer, Options, Via};
use super::{Notifier, wake};
use crate::analysis::Criteria;
use crate::analysis::repair::{self, Addition, Plan, SecretName};
use crate::config::Doctor;
use crate::controller::session::{self, Session};
use crate::controller::temporary::Temporary;
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{Access, ApiError};
use crate::model::objects::Meta;
use crate::model::twin_state::Maker;
use crate::model::{Key, Snapshot, annotations};
use crate::plan::{Desired, Intent, Write};

pub struct Repair {
    pub criteria: Criteria,
    name: String,
    given_secrets: Vec<SecretName>,
    client: Client,
    dialer: Dialer,
    progress: fn(&str),
}

/// A change that has just been made.
pub enum Step<'a> {
    Added(&'a Addition),
    MendedTwin(&'a Write),
    Deleted(&'a Meta),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.quoted())]
    Cluster(#[from] ApiError),
    #[error(transparent)]
    Session(#[from] session::Error),
    #[error("{0}")]
    Failed(String),
    /// Why no further pod may be restarted.
    #[error("{0}")]
    Stopped(String),
}

/// How the webhook fares now.
pub struct Checked {
    pub failures: Vec<String>,
    /// Only an admission webhook can be tried through the apiserver.
    pub was_called: bool,
    /// A configuration of that name which `rescue` still holds.
    pub rescued: Option<Key>,
}

impl Repair {
    pub async fn new(
        access: &Access,
        (name, given_secrets): (String, Vec<SecretName>),
        via: Via,
        progress: fn(&str),
    ) -> Result<Self, Error> {
        let client = access.connect().await?;
        let criteria = doctor::criteria(None, Duration::ZERO, access);
        let timeout = Doctor::default().timeout.0;
        let options = Options { via, timeout, purpose: Purpose::Repair, progress: &|_| {} };
        let dialer = Dialer::new(&client, &options).await;
        Ok(Self { criteria, name, given_secrets, client, dialer, progress })
    }

    pub async fn plan(&self) -> Result<Plan, Error> {
        let snapshot = self.look().await?;
        let secrets =
            secrets::read(&self.client, &snapshot, &self.name, &self.given_secrets).await?;
        let mut plan = repair::plan(&snapshot, &self.criteria, &self.name, &secrets);
        let unread = snapshot.unchecked.iter();
        plan.seen.extend(unread.map(|gap| format!("could not read {}: {}", gap.what, gap.why)));
        for restart in std::mem::take(&mut plan.restarts) {
            match self.refusal(&restart).await {
                Some(why) => plan.obstacles.push(why),
                None => plan.restarts.push(restart),
            }
        }
        if plan.restarts.is_empty() {
            plan.later.clear();
        }
        Ok(plan)
    }

    pub async fn apply(&self, plan: &Plan, mut notify: impl FnMut(Step<'_>)) -> Result<(), Error> {
        self.add(&plan.additions, &mut notify).await?;
        for restart in &plan.restarts {
            self.restart(restart, &mut notify).await?;
            if !plan.later.is_empty() {
                let mut due = self.plan().await?.additions;
                due.retain(|addition| is_announced(addition, plan));
                self.add(&due, &mut notify).await?;
            }
        }
        Ok(())
    }

    /// Checks the result through the apiserver, on a new connection.
    pub async fn check(&self) -> Result<Checked, Error> {
        let snapshot = self.look().await?;
        let originals =
            Vec::from_iter(snapshot.originals().filter(|original| original.key.name == self.name));
        let callers = repair::callers(&snapshot, &self.name);
        let served =
            Vec::from_iter(callers.iter().flat_map(|targets| repair::served(&snapshot, targets)));
        let untrusted =
            served.iter().filter_map(|(place, served)| Some((place, served.problem.as_ref()?)));
        let mut failures = Vec::from_iter(untrusted.map(|(at, (why, _))| format!("{at}: {why}")));

        let mut witnesses = Temporary::new(&self.client).map_err(session::Error::from)?;
        match witnesses.install(&originals).await {
            Ok(()) => {
                let failed_calls = witnesses.failures().await.into_iter();
                failures.extend(
                    failed_calls.map(|(key, why)| format!("the apiserver's call to {key}: {why}")),
                );
            }
            Err(error) => {
                failures.push(format!("the apiserver's own call could not be tried: {error}"))
            }
        }
        witnesses.remove().await.map_err(|error| {
            Error::Failed(format!(
                "a test configuration is left, which `release --all` removes: {error}"
            ))
        })?;
        if originals.is_empty() && served.is_empty() {
            failures.push("no endpoint showed a certificate".into());
        }
        let is_rescued =
            |key: &Key| snapshot.twin_state(key).is_some_and(|twin| twin.made_by == Maker::Rescue);
        let was_called = !originals.is_empty();
        Ok(Checked {
            failures,
            was_called,
            rescued: originals.into_iter().map(|original| original.key).find(is_rescued),
        })
    }

    /// Call this once the webhook works again.
    pub async fn wake_workloads(&self, notify: Notifier<'_>) -> Result<(), Error> {
        let callers = repair::callers(&self.look().await?, &self.name).into_iter().flatten();
        let names = callers.map(|caller| caller.object.name).collect();
        wake::held_up(&self.client, &self.criteria, &names, notify).await;
        Ok(())
    }

    async fn look(&self) -> Result<Snapshot, Error> {
        let policy = &self.criteria.policy;
        let mut snapshot =
            snapshot::load(&self.client, policy, Purpose::Repair, &self.progress).await?;
        let targets = Vec::from_iter(repair::callers(&snapshot, &self.name).into_iter().flatten());
        self.dialer.dial_all(&mut snapshot, &targets, &self.progress).await;
        (self.progress)("");
        match (targets.is_empty(), snapshot.unchecked.first()) {
            (true, Some(gap)) => Err(Error::Failed(format!("{}: {}", gap.what, gap.why))),
            (true, None) => {
                Err(session::Error::unknown(&snapshot.configurations, &self.name).into())
            }
            (false, _) => Ok(snapshot),
        }
    }

    async fn add(
        &self,
        additions: &[Addition],
        notify: &mut impl FnMut(Step<'_>),
    ) -> Result<(), Error> {
        if additions.is_empty() {
            return Ok(());
        }
        for addition in additions {
            bundles::add(&self.client, addition).await.map_err(|error| {
                Error::Failed(format!(
                    "could not {}: {}; run this again",
                    addition.what,
                    error.quoted()
                ))
            })?;
            notify(Step::Added(addition));
        }
        // A twin that calls the webhook itself has a copy of each bundle. With no guard running,
        // nothing else would update it.
        let mut session = Session::open(self.client.clone(), false).await?;
        let is_mended = |key: &Key| additions.iter().any(|addition| addition.object == key.into());
        let keys = annotations::twinned(&session.cluster).filter(is_mended);
        let intents = keys.map(|key| (key, Intent::Keep)).collect();
        let desired = Desired { intents, ..Desired::default() };
        session.converge(&desired, |write| notify(Step::MendedTwin(write))).await?;
        Ok(())
    }
}

/// The person agreed to the first plan, so a later one may add no other CA.
fn is_announced(addition: &Addition, plan: &Plan) -> bool {
    addition.cas.iter().all(|ca| plan.later.iter().any(|announced| announced.fingerprint == *ca))
}
