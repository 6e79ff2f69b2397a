//! `rescue`: lets critical requests past a webhook that gives no verdict, with no guard installed.

mod recovery;
mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use self::verify::Verdict;
use super::home::note_rescues;
use super::output::{labelled, read_config, say, say_warnings, say_write, show_progress};
use super::{Outcome, release};
use crate::analysis::{Criteria, Survey};
use crate::clock;
use crate::config::{Doctor, File};
use crate::controller::session::{self, Request, Session, Wish};
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{Access, ApiError, detect, workloads};
use crate::model::coverage::Coverage;
use crate::model::objects::Workload;
use crate::model::record::{Maker, Scope, Starting};
use crate::model::{Configuration, Key};
use crate::operations::doctor::{self, Options, Via};
use crate::plan::{Intent, State};
use crate::policy::builtin::PLATFORMS;
use crate::policy::installed::namespaces_of;
use crate::shell::program;
use crate::text::{first_few, printable};

/// Free a stuck cluster now: let critical requests past a failing webhook, while tenants stay blocked
///
/// It needs no guard in the cluster. It makes a twin of each configuration, adds one match condition
/// to the original, and wakes the critical DaemonSets and ReplicaSets that are backing off. Then
/// it tries the blocked requests as dry runs, and exits 1 if a webhook that it was given still blocks one.
/// The twin calls the webhook itself, so its verdicts stand again as soon as it answers.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The name of a mutating or validating webhook configuration; both, where they share it
    #[arg(value_name = "NAME", required_unless_present = "broken", conflicts_with = "broken")]
    names: Vec<String>,
    /// Find the names: each webhook that fails now, and blocks what the cluster needs
    #[arg(long)]
    broken: bool,
    /// Make this namespace critical too, such as a CNI's that the presets do not know
    #[arg(long, value_name = "NAMESPACE")]
    also: Vec<String>,
    /// Skip the webhook even when it answers, for one that denies what the cluster needs
    #[arg(long, conflicts_with = "broken")]
    despite_denials: bool,
    /// Take back the rescue of these names. Any guard goes on protecting them
    #[arg(long, conflicts_with_all = ["broken", "also", "despite_denials", "until_healthy", "config"])]
    undo: bool,
    /// Stay, and undo each rescue once its webhook gives verdicts again
    #[arg(long, conflicts_with = "dry_run")]
    until_healthy: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Use this config's rules instead of the default presets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard rescue windows-gmsa-webhook --dry-run
  webhook-guard rescue windows-gmsa-webhook
  webhook-guard rescue --broken --until-healthy
  webhook-guard rescue windows-gmsa-webhook --undo";

/// One run of the command.
struct Rescue {
    args: Args,
    file: Option<File>,
    criteria: Criteria,
    session: Session,
    names: BTreeSet<String>,
    started: Timestamp,
}

pub async fn run(args: Args) -> Outcome {
    if args.undo {
        return release::undo_rescue(args.names, args.dry_run, args.access).await;
    }
    let file = read_config(args.config.as_deref())?;
    let criteria = doctor::criteria(file.as_ref(), Duration::ZERO, &args.access);
    let session = Session::open(args.access.connect().await?, args.dry_run).await?;
    let mut rescue = Rescue {
        names: args.names.iter().cloned().collect(),
        args,
        file,
        criteria,
        session,
        started: clock::now(),
    };
    rescue.check_namespaces().await?;
    if rescue.args.broken {
        let is_any_blocked;
        (rescue.names, is_any_blocked) = rescue.find_broken().await?;
        if rescue.names.is_empty() {
            return Ok(!is_any_blocked);
        }
    }
    let verdict = loop {
        let (keys, verdict) = (rescue.keys()?, rescue.apply().await?);
        // The apiserver names only the first webhook that fails, so each rescue can show the next.
        let more = &verdict.failing() - &rescue.names;
        if !rescue.args.broken || more.is_empty() {
            say(&format!("\n{}", labelled("", &rescue.effect(&keys))));
            break verdict;
        }
        more.iter().for_each(|name| say(&format!("{name} fails too")));
        rescue.names.extend(more);
    };
    note_rescues(&rescue.session, rescue.started).await;
    let keys = rescue.keys()?;
    let undo = rescue
        .criteria
        .commands
        .guard("rescue --undo", &Vec::from_iter(keys.iter().map(Into::into)));
    say(&format!("To undo: {undo}"));
    let is_free = rescue.args.dry_run || verdict.tell(&rescue);
    if rescue.args.until_healthy {
        return rescue.until_healthy(keys).await;
    }
    Ok(is_free)
}

impl Rescue {
    fn keys(&self) -> Result<Vec<Key>, session::Error> {
        self.session.find(&Vec::from_iter(self.names.iter().cloned()))
    }

    async fn check_namespaces(&self) -> Result<(), Box<dyn Error>> {
        let also = &self.args.also;
        let is_name = |it: &&str| {
            !it.is_empty() && it.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        let existing = detect::namespaces(
            &self.session.client,
            also.iter().map(String::as_str).filter(is_name).collect(),
        )
        .await?;
        match also.iter().find(|it| *it == "default" || !existing.contains(*it)) {
            Some(it) if it == "default" => Err("--also default would let everybody past the webhook; move what must start to a namespace of its own. Nothing was changed".into()),
            Some(it) => Err(format!("--also: there is no namespace \"{}\", and whoever made it would get past the webhook; give one existing name for each --also. Nothing was changed", printable(it)).into()),
            None => Ok(()),
        }
    }

    /// By doctor's checks, and by dry runs, which also show a webhook that only the apiserver cannot call.
    /// With the names comes whether any webhook failed a dry run.
    async fn find_broken(&self) -> Result<(BTreeSet<String>, bool), Box<dyn Error>> {
        let options = Options {
            via: Via::Auto,
            timeout: Doctor::default().timeout.0,
            purpose: Purpose::Doctor,
            progress: &show_progress,
        };
        let checking = doctor::check_cluster(&self.args.access, &self.criteria, &options);
        let (report, tried) = tokio::join!(checking, self.verify(&[], &[]));
        show_progress("");
        let report = report?;
        let mut names = tried.failing();
        names.extend(report.findings.iter().flat_map(|finding| finding.broken.clone()));
        for name in names.iter() {
            say(&format!("{name} fails, and blocks what the cluster needs"));
        }
        if names.is_empty() {
            say(if tried.has_failure() {
                "Found no webhook that is safe to rescue unasked. Nothing was changed."
            } else {
                "Found no failing webhook that blocks what the cluster needs. Nothing was changed."
            });
            tried.tell(self);
            if !report.complete || !report.findings.is_empty() {
                say(&format!(
                    "For what else was found, or could not be checked: {} doctor{}",
                    program(),
                    self.args.access.flags()
                ));
            }
        }
        Ok((names, tried.has_failure()))
    }

    /// By discovery's rules, the webhooks whose pods may start past each of these.
    async fn starting(&self, keys: &[Key]) -> Result<BTreeMap<Key, Starting>, ApiError> {
        let snapshot =
            snapshot::load(&self.session.client, &self.criteria.policy, Purpose::Drill, &|_| {})
                .await?;
        let stored = Coverage::stored(&snapshot.configurations).map(|(coverage, _)| coverage);
        let coverage = self.criteria.coverage.clone().or(stored).unwrap_or_default();
        let rings = Survey::of(&snapshot, &coverage).rings;
        let bound = rings.bound_in(&snapshot);
        let starting = |original: Configuration| {
            let starting =
                rings.starting(&original, &coverage, &bound, |it| snapshot.has_no_endpoint(it));
            (original.key, starting)
        };
        Ok(snapshot
            .originals()
            .filter(|original| keys.contains(&original.key))
            .map(starting)
            .collect())
    }

    async fn apply(&mut self) -> Result<Verdict, Box<dyn Error>> {
        let keys = self.keys()?;
        let also = self.args.also.iter().cloned().collect();
        let starting = if self.args.broken { Some(self.starting(&keys).await?) } else { None };
        let wish = Wish::Rescue {
            also: &also,
            despite_denials: self.args.despite_denials,
            starting: starting.as_ref(),
        };
        let (desired, unread) = self
            .session
            .protection(&Request { keys: &keys, file: self.file.as_ref(), wish })
            .await?;
        if let Some(error) = &unread {
            say(&labelled(
                "warning: ",
                &format!(
                    "the rules may lack a CNI, a platform or another webhook's namespace: {error}"
                ),
            ))
        }
        let mut changes = 0;
        let mut tell = |write: &_| {
            changes += 1;
            say_write(write, self.args.dry_run);
        };
        self.session.preflight(&desired).await?;
        self.session.note_released(&keys, false).await?.iter().for_each(&mut tell);
        let steps = self.session.converge(&desired, tell).await?;
        say_warnings(&steps);
        for step in steps.iter().filter(|step| step.status.state == State::Observed) {
            say(&labelled("warning: ", &format!("{}: {}", step.key, step.status.why)));
        }
        let changed = desired.intents.into_iter().filter(|(_, intent)| *intent != Intent::Keep);
        let woken =
            wake_workloads(&self.session, &Vec::from_iter(changed.map(|(key, _)| key))).await;
        if changes + woken.len() == 0 {
            say("Nothing to change: this is in place already.");
        }
        Ok(if self.args.dry_run { Verdict::default() } else { self.verify(&keys, &woken).await })
    }

    fn effect(&self, keys: &[Key]) -> String {
        let (args, session) = (&self.args, &self.session);
        let verb = if args.dry_run {
            "This was a dry run. Without --dry-run, critical requests (kube-system, CNI, nodes) would"
        } else {
            "Critical requests (kube-system, CNI, nodes) now"
        };
        let is_rendered =
            |key: &Key| session.record(key).is_some_and(|record| record.made_by == Maker::Render);
        let effect = if keys.iter().any(is_rendered) {
            format!(
                "{verb} go to the twin that `render` made. That calls only the guard, so while no guard runs they skip this webhook even when it answers."
            )
        } else if args.despite_denials {
            format!("{verb} skip this webhook, even when it answers, until the rescue is undone.")
        } else {
            format!(
                "{verb} pass whenever this webhook gives no verdict. Once it answers again, its verdicts stand."
            )
        };
        let records = keys.iter().filter_map(|key| session.record(key));
        let (mut more, mut of_platforms) = (BTreeSet::new(), BTreeSet::new());
        for Scope { rescued, rules, .. } in records.map(|it| it.settings.scope) {
            let known = PLATFORMS.iter().flat_map(namespaces_of);
            let scope = Scope { rules, ..Scope::default() };
            of_platforms.extend(known.filter(|it| scope.covers(it)));
            more.extend(rescued);
        }
        let sentence = |start: &str, names: Vec<&str>| {
            if names.is_empty() {
                String::new()
            } else {
                format!(" {start} {} count as critical too.", first_few(names, 30))
            }
        };
        let more = sentence("Requests in", more.iter().map(String::as_str).collect())
            + &sentence("For this platform, requests in", of_platforms.into_iter().collect());
        format!(
            "{effect}{more} All other requests still need it. If its owner reverts the change, pause the owner or install the guard."
        )
    }
}

/// A workload that cannot be woken will still retry by itself, so that is a warning.
async fn wake_workloads(session: &Session, keys: &[Key]) -> Vec<Workload> {
    let token = workloads::wake_token(&session.cluster, keys);
    let listed = workloads::critical(&session.client, &session.cluster, keys).await;
    let mut asleep = listed
        .inspect_err(|error| say(&format!("warning: no workload was woken: {error}")))
        .unwrap_or_default();
    asleep.retain(|workload| workloads::needs_waking(workload, &token));
    for workload in &asleep {
        let kind = workload.kind.to_lowercase();
        let metadata = &workload.metadata;
        let shown = format!("{kind}/{} in {}", metadata.name, metadata.namespace);
        say(&if session.is_dry_run {
            format!("would wake {shown}")
        } else {
            match workloads::annotate(&session.client, workload, Some(&token)).await {
                Ok(()) => format!("woke {shown}"),
                Err(error) => format!(
                    "warning: {shown} was not woken; if another webhook is in the way, rescue that too: {error}"
                ),
            }
        });
    }
    asleep
}
