//! `rescue`: lets requests past a webhook that gives no verdict, with no guard installed.

mod checks;
mod input;
mod progress;
mod recovery;
mod verification;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

pub use self::verification::{NextStep, Verification};
use super::doctor::{self, Options, Via};
use super::guards::note_rescues;
use super::notice::notify_warnings;
use super::{Notice, Notifier, wake};
use crate::analysis::ordinary::Ordinary;
use crate::analysis::{Criteria, Report, Survey};
use crate::audit::record::RescueInvocation;
use crate::clock;
use crate::config::{Doctor, File};
use crate::controller::session::{self, Request, RequestKind, Session};
use crate::k8s::snapshot::{self, Progress, Purpose};
use crate::k8s::{Access, ApiError, api, policies};
use crate::model::coverage::Coverage;
use crate::model::twin_state::{Maker, Scope, Starting};
use crate::model::{Configuration, Key};
use crate::plan::{Intent, State};
use crate::policy::allowance::{self, Allowance};
use crate::policy::builtin::PLATFORMS;
use crate::policy::installed::namespaces_of;
use crate::shell::shell_word;

/// What the person asked for.
#[derive(Default)]
pub struct Flags {
    /// `--broken` chose the webhooks. No person named them, so their own namespaces are not
    /// trusted.
    pub broken: bool,
    pub also: BTreeSet<String>,
    pub allowances: Vec<Allowance>,
    pub despite_denials: bool,
    pub dry_run: bool,
}

/// One run of the command.
pub struct Rescue<'a> {
    pub flags: Flags,
    pub criteria: Criteria,
    /// The configurations to rescue.
    pub names: BTreeSet<String>,
    file: Option<File>,
    access: &'a Access,
    session: Session,
    started: Timestamp,
    notify: Notifier<'a>,
    progress: Progress<'a>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(#[from] ApiError),
    #[error(transparent)]
    Session(#[from] session::Error),
    #[error("{0}. Nothing was changed")]
    Input(String),
    #[error("{0}")]
    Failed(String),
}

/// What is in force after a rescue.
pub struct Effect {
    /// Its twin is one that `render` made, which calls only the guard.
    pub is_rendered: bool,
    /// The namespaces that the rescue made critical, in addition to the rules.
    pub namespaces: BTreeSet<String>,
    /// The webhooks' own namespaces, where controllers may start pods until those webhooks have one.
    pub starting: BTreeSet<String>,
    pub platform_namespaces: BTreeSet<&'static str>,
    /// The names of the rules of `--allow`.
    pub allowed: BTreeSet<String>,
    pub is_for_everyone: bool,
    /// What the webhook goes on refusing while it is down.
    pub ordinary: Option<Ordinary>,
}

/// A dead webhook may make the request for the user's name hang.
const WHOAMI_LIMIT: Duration = Duration::from_secs(2);

impl Flags {
    /// The flags that let more requests through, as a person would type them.
    pub fn widening(&self) -> String {
        let also = self.also.iter().map(|namespace| format!("--also {}", shell_word(namespace)));
        let skip = self.despite_denials.then(|| "--despite-denials".into());
        also.chain(self.allowances.iter().map(Allowance::to_string)).chain(skip).join(" ")
    }
}

impl<'a> Rescue<'a> {
    pub async fn open(
        access: &'a Access,
        (flags, file): (Flags, Option<File>),
        notify: Notifier<'a>,
        progress: Progress<'a>,
    ) -> Result<Self, Error> {
        let criteria = doctor::criteria(file.as_ref(), Duration::ZERO, access);
        let session = Session::open(access.connect().await?, flags.dry_run).await?;
        let names = BTreeSet::new();
        let started = clock::now();
        let rescue =
            Self { flags, criteria, names, file, access, session, started, notify, progress };
        rescue.check_namespaces().await?;
        rescue.check_resources().await?;
        Ok(rescue)
    }

    /// Picks every webhook that is failing requests, by doctor's checks and by dry runs.
    pub async fn pick_broken(&mut self) -> Result<(Report, Verification), Error> {
        let (report, tried) = tokio::join!(self.diagnose(), self.verify(&[], &[]));
        let report = report?;
        self.names = &report.broken() | &tried.failing();
        for name in &self.names {
            (self.notify)(Notice::Found(&format!("{name} is failing requests")));
        }
        Ok((report, tried))
    }

    /// Rescues what was picked, and checks its work.
    pub async fn run(&mut self) -> Result<Verification, Error> {
        self.warn_of_copies().await;
        let verification = loop {
            let verification = self.apply().await?;
            // The apiserver names only the first webhook that fails, so each rescue can show the next.
            let more = &verification.failing() - &self.names;
            if !self.flags.broken || more.is_empty() {
                break verification;
            }
            more.iter().for_each(|name| (self.notify)(Notice::Found(&format!("{name} fails too"))));
            self.names.extend(more);
        };
        if !self.flags.dry_run {
            let asked = RescueInvocation { by: self.whoami().await, flags: self.flags.widening() };
            note_rescues(&self.session, self.started, Some((&asked, &self.keys()?)), self.notify)
                .await;
        }
        Ok(verification)
    }

    pub fn keys(&self) -> Result<Vec<Key>, session::Error> {
        self.session.find(&Vec::from_iter(self.names.iter().cloned()))
    }

    pub fn effect(&self, keys: &[Key]) -> Effect {
        let twin_states =
            Vec::from_iter(keys.iter().filter_map(|key| self.session.twin_state(key)));
        let scopes = || twin_states.iter().map(|twin_state| &twin_state.settings.scope);
        let is_rendered = twin_states.iter().any(|twin_state| twin_state.made_by == Maker::Render);
        let is_for_everyone =
            !is_rendered && scopes().all(|scope| allowance::is_everyone(&scope.allowed));
        let is_covered = |namespace: &&str| scopes().any(|scope: &Scope| scope.covers(namespace));
        let lives = keys.iter().filter_map(|key| self.session.cluster.get(key));
        Effect {
            namespaces: scopes().flat_map(|scope| scope.rescued.clone()).collect(),
            starting: scopes()
                .flat_map(|scope| scope.starting.values().flatten().cloned())
                .collect(),
            platform_namespaces: PLATFORMS
                .iter()
                .flat_map(namespaces_of)
                .filter(is_covered)
                .collect(),
            allowed: scopes()
                .flat_map(|scope| &scope.allowed)
                .map(|rule| rule.name.clone())
                .collect(),
            ordinary: Ordinary::at(lives.flat_map(|live| &live.entries)),
            is_rendered,
            is_for_everyone,
        }
    }

    async fn diagnose(&self) -> Result<Report, ApiError> {
        let timeout = Doctor::default().timeout.0;
        let options =
            Options { via: Via::Auto, timeout, purpose: Purpose::Doctor, progress: self.progress };
        let report = doctor::check_cluster(self.access, &self.criteria, &options).await;
        (self.progress)("");
        report
    }

    /// For each of these configurations, finds the other webhooks whose pods may start without it.
    async fn starting(&self, keys: &[Key]) -> Result<BTreeMap<Key, Starting>, ApiError> {
        let snapshot =
            snapshot::load(&self.session.client, &self.criteria.policy, Purpose::Drill, &|_| {})
                .await?;
        let stored = Coverage::stored(&snapshot.configurations).map(|(coverage, _)| coverage);
        let coverage = self.criteria.coverage.clone().or(stored).unwrap_or_default();
        let rings = Survey::of(&snapshot, &coverage).rings;
        let bound = rings.bound_in(&snapshot);
        let starting = |original: Configuration| {
            let starting = rings.starting(&original, &coverage, &bound, |service| {
                snapshot.has_no_endpoint(service)
            });
            (original.key, starting)
        };
        Ok(snapshot
            .originals()
            .filter(|original| keys.contains(&original.key))
            .map(starting)
            .collect())
    }

    async fn apply(&mut self) -> Result<Verification, Error> {
        let keys = self.keys()?;
        let notify = self.notify;
        let Flags { broken, also, allowances, despite_denials, dry_run } = &self.flags;
        let starting = if *broken { Some(self.starting(&keys).await?) } else { None };
        let kind = RequestKind::Rescue {
            also,
            allowances,
            despite_denials: *despite_denials,
            starting: starting.as_ref(),
        };
        let request = Request { keys: &keys, file: self.file.as_ref(), kind };
        let (desired, unread) = self.session.protection(&request).await?;
        if let Some(error) = &unread {
            notify(Notice::Warning(&format!(
                "the rules may lack a CNI, a platform or another webhook's namespace: {error}"
            )));
        }
        let mut changes = 0;
        let mut wrote = |write: &_| {
            changes += 1;
            notify(Notice::Wrote(write));
        };
        self.session.preflight(&desired).await?;
        self.session.note_released(&keys, false).await?.iter().for_each(&mut wrote);
        let steps = self.session.converge(&desired, wrote).await?;
        notify_warnings(&steps, notify);
        for step in steps.iter().filter(|step| step.status.state == State::Observed) {
            notify(Notice::Warning(&format!("{}: {}", step.key, step.status.why)));
        }
        let changed = desired.intents.into_iter().filter(|(_, intent)| *intent != Intent::Keep);
        let woken =
            wake::critical(&self.session, &Vec::from_iter(changed.map(|(key, _)| key)), notify)
                .await;
        if changes + woken.len() == 0 {
            notify(Notice::Found("Nothing to change: this is in place already."));
        }
        Ok(if *dry_run { Verification::default() } else { self.verify(&keys, &woken).await })
    }

    async fn warn_of_copies(&self) {
        if self.flags.allowances.is_empty() {
            return;
        }
        let is_given = |live: &&Configuration| self.names.contains(&live.key.name);
        let given =
            Vec::from_iter(self.session.cluster.values().map(|live| &**live).filter(is_given));
        for (kind, policy) in policies::list(&self.session.client).await.unwrap_or_default() {
            if given.iter().any(|live| policy.follows(live)) {
                let name = &policy.metadata.name;
                (self.notify)(Notice::Warning(&format!(
                    "{kind} {name} copies this webhook's conditions, so it will not judge what you let through either, until the rescue is undone"
                )));
            }
        }
    }

    /// Names the person for the record. A webhook can block the question, so the kubeconfig is the
    /// fallback.
    async fn whoami(&self) -> String {
        let asking = tokio::time::timeout(WHOAMI_LIMIT, api::own_user(&self.session.client));
        let user = asking.await.ok().flatten();
        user.or_else(|| self.access.claimed_user()).unwrap_or("an unknown user".into())
    }
}
