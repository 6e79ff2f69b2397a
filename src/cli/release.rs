//! `release`: undoes the guard's changes to other people's configurations.

use super::Outcome;
use super::home::{homes, note_rescues};
use super::output::{labelled, say, say_warnings, say_write};
use crate::audit::store::{self, Home};
use crate::clock;
use crate::controller::secret_name;
use crate::controller::session::{self, Session};
use crate::k8s::{Access, ApiError, workloads};
use crate::model::Key;
use crate::model::annotations::{Canary, SKIP, WOKEN};
use crate::model::objects::Workload;
use crate::model::record::Maker;
use crate::plan::{Desired, Intent, Skip, Write};
use crate::shell::{program, shell_word};

/// Restore the original configuration, and keep guards away from it
///
/// It exits 1 if something is left, other than a condition that the owner ships.
#[derive(Default, clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("which").required(true))]
pub struct Args {
    /// Release these, and mark them so that guards leave them alone. A twin from `rescue` is only removed
    #[arg(value_name = "NAME", group = "which")]
    names: Vec<String>,
    /// For uninstalling: leave no twin, canary, witness, CA Secret or mark. Running guards stand down
    #[arg(long, group = "which")]
    all: bool,
    /// With --all: only what belongs to the guard with this cluster.name
    #[arg(long, value_name = "NAME", conflicts_with = "names")]
    guard: Option<String>,
    /// With --all: also delete the record of outages and bypasses, which is otherwise kept
    #[arg(long, conflicts_with = "names")]
    delete_record: bool,
    /// With --all: the guard's namespace [default: the one that its canary names, or kube-system]
    #[arg(short, long, value_name = "NAMESPACE", conflicts_with = "names")]
    namespace: Option<String>,
    /// Take back the release of these names, so that guards protect them again
    #[arg(long, conflicts_with = "all")]
    undo: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard release windows-gmsa-webhook
  webhook-guard release windows-gmsa-webhook --undo
  webhook-guard release --all --dry-run";

/// One run of the command.
struct Release {
    args: Args,
    session: Session,
    changes: usize,
    is_anything_left: bool,
}

pub async fn run(args: Args) -> Outcome {
    let session = Session::open(args.access.connect().await?, args.dry_run).await?;
    let mut release = Release { args, session, changes: 0, is_anything_left: false };
    match (release.args.all, release.args.undo) {
        (true, _) => release.all().await?,
        (_, true) => release.undo().await?,
        _ => release.named().await?,
    }
    Ok(release.finish())
}

/// For `rescue --undo`.
pub async fn undo_rescue(names: Vec<String>, dry_run: bool, access: Access) -> Outcome {
    let session = Session::open(access.connect().await?, dry_run).await?;
    let keys = session.find(&names)?;
    let args = Args { names, dry_run, access, ..Args::default() };
    let mut release = Release { args, session, changes: 0, is_anything_left: false };
    let desired = release.session.undo_rescue(keys);
    release.restore(&desired).await?;
    Ok(release.finish())
}

impl Release {
    fn finish(&self) -> bool {
        if self.changes == 0 && !self.is_anything_left {
            say("Nothing to change.");
        }
        !self.is_anything_left
    }

    async fn restore(&mut self, desired: &Desired) -> Result<(), session::Error> {
        self.session.preflight(desired).await?;
        let Session { client, cluster, .. } = &self.session;
        let keys = Vec::from_iter(desired.intents.keys().cloned());
        if keys.iter().any(|key| self.session.is_rescued(key)) {
            let listed = workloads::critical(client, cluster, &keys).await;
            self.clear_wake_annotations(listed).await;
        }
        self.note_end_of_rescues(desired).await;
        self.converge(desired).await
    }

    async fn named(&mut self) -> Result<(), session::Error> {
        // Undoing a rescue must not keep a guard away, now or later.
        let is_rescued =
            |key: &Key| self.session.record(key).is_some_and(|it| it.made_by == Maker::Rescue);
        let (rescued, keys): (Vec<_>, Vec<_>) =
            self.session.find(&self.args.names)?.into_iter().partition(is_rescued);
        let mut desired = self.session.release(keys.clone(), Skip::Set);
        desired.intents.extend(self.session.release(rescued, Skip::Leave).intents);
        self.restore(&desired).await?;
        match self.session.note_released(&keys, true).await {
            Ok(writes) => writes.iter().for_each(|write| self.tell(write)),
            Err(error) => say(&labelled(
                "warning: ",
                &format!(
                    "the release ends if its owner removes the annotation {SKIP}, since the canary cannot be written: {error}"
                ),
            )),
        }
        if self.changes > 0 && !keys.is_empty() && !self.args.dry_run {
            say(&labelled(
                "",
                &format!(
                    "Guards leave this alone until you run `release NAME --undo` or `rescue`, or remove the annotation {SKIP}."
                ),
            ));
        }
        Ok(())
    }

    async fn undo(&mut self) -> Result<(), session::Error> {
        let keys = self.session.find(&self.args.names)?;
        let intents = keys.iter().map(|key| (key.clone(), Intent::Unmark)).collect();
        let desired = Desired { intents, ..Desired::default() };
        self.session.preflight(&desired).await?;
        for write in self.session.note_released(&keys, false).await? {
            self.tell(&write);
        }
        self.converge(&desired).await
    }

    async fn all(&mut self) -> Result<(), session::Error> {
        let guard = self.args.guard.clone();
        let guard = guard.as_deref();
        let homes = homes(&self.session.cluster, guard, self.args.namespace.as_deref());
        let mut desired = self.session.release(self.session.touched(guard), Skip::Clear);
        self.session.preflight(&desired).await?;
        self.session.stop_guards(guard).await?;
        // A guard on standby may have engaged before it stopped.
        desired
            .intents
            .extend(self.session.release(self.session.touched(guard), Skip::Clear).intents);
        // All of these while the twins still let them past a dead webhook.
        let Session { client, cluster, .. } = &self.session;
        let keys = Vec::from_iter(desired.intents.keys().cloned());
        // After standby has stepped back, no twin says which workloads were critical.
        let listed = match workloads::all(client).await {
            Err(ApiError::Forbidden(_)) => workloads::critical(client, cluster, &keys).await,
            all => all,
        };
        self.clear_wake_annotations(listed).await;
        self.note_end_of_rescues(&desired).await;
        for home in &homes {
            self.delete_ca(home).await;
            self.settle_record(home).await;
        }
        self.converge(&desired).await?;
        self.session.delete_canaries(guard).await?.iter().for_each(|write| self.tell(write));
        for key in self.session.leftovers(&desired, guard) {
            self.left(&format!("{key} has come back; stop the guard, and run this again"));
        }
        Ok(())
    }

    async fn converge(&mut self, desired: &Desired) -> Result<(), session::Error> {
        let Self { args, session, changes, .. } = self;
        let tell = |write: &_| {
            *changes += 1;
            say_write(write, args.dry_run);
        };
        say_warnings(&session.converge(desired, tell).await?);
        Ok(())
    }

    async fn note_end_of_rescues(&mut self, desired: &Desired) {
        let Self { args, session, .. } = self;
        if !store::rescued(&session.cluster).is_empty() && !args.dry_run && !args.delete_record {
            let (_, after, _) = crate::plan::rehearse(&session.cluster, desired);
            let before = std::mem::replace(&mut session.cluster, after);
            note_rescues(session, clock::now()).await;
            session.cluster = before;
        }
    }

    async fn delete_ca(&mut self, home: &Home) {
        let what =
            format!("secret/{} in {}: the guard's CA", secret_name(&home.guard), home.namespace);
        let deleted = self.session.delete_ca(&home.namespace, &home.guard).await;
        self.note_deletion(home, &what, deleted);
    }

    /// Deletes the stored status, and says what becomes of the record.
    async fn settle_record(&mut self, home: &Home) {
        let record =
            format!("{}: the record of outages and bypasses", home.shown(&home.record_name()));
        let status = format!("{}: the replicas' status", home.shown(&home.status_name()));
        let deleted = self.delete_stored(home, home.status_name()).await;
        self.note_deletion(home, &status, deleted);
        if self.args.delete_record {
            let deleted = self.delete_stored(home, home.record_name()).await;
            return self.note_deletion(home, &record, deleted);
        }
        if !home.read(&self.session.client, home.record_name()).await.is_ok_and(|it| it.exists()) {
            return;
        }
        if !self.args.dry_run {
            // Without this, `report` only overstates a gap.
            let _ = home.note_release(&self.session.client).await;
        }
        let [guard, namespace, name] =
            [&home.guard, &home.namespace, &home.record_name()].map(|it| shell_word(it));
        say(&format!(
            "kept {record}\n  To read it:   {1} report --guard {guard} --namespace {namespace}{0}\n  To delete it: kubectl delete configmap {name} --namespace {namespace}{0}",
            self.args.access.flags(),
            program()
        ));
    }

    async fn delete_stored(&self, home: &Home, name: String) -> Result<bool, ApiError> {
        let stored = home.read(&self.session.client, name).await?;
        if stored.exists() && !self.args.dry_run {
            stored.delete(&self.session.client).await?;
        }
        Ok(stored.exists())
    }

    async fn clear_wake_annotations(&mut self, listed: Result<Vec<Workload>, ApiError>) {
        let listed = listed.unwrap_or_else(|error| {
            self.left(&format!(
                "any annotation {WOKEN} is left, since workloads cannot be listed: {error}"
            ));
            Vec::new()
        });
        for workload in listed.iter().filter(|it| it.metadata.annotations.contains_key(WOKEN)) {
            let what = format!("the annotation {WOKEN} of {}", workload.shown());
            let cleared = if self.args.dry_run {
                Ok(())
            } else {
                workloads::annotate(&self.session.client, workload, None).await
            };
            match cleared {
                Ok(()) | Err(ApiError::NotFound(_)) => self.tell_deleted(&what),
                Err(error) => self.left(&format!("{what} is left: {error}")),
            }
        }
    }

    fn note_deletion(&mut self, home: &Home, what: &str, existed: Result<bool, ApiError>) {
        let was_there = self.session.cluster.contains_key(&Canary::key(&home.guard));
        match existed {
            Ok(false) => {}
            Ok(true) => self.tell_deleted(what),
            // Nothing shows that a guard was ever here, and whoever ran `rescue` needs no such right.
            Err(error @ ApiError::Forbidden(_)) if !was_there => {
                say(&labelled("note: ", &format!("{what}, is left if it exists: {error}")))
            }
            Err(error) => self.left(&format!("{what}, is left if it exists: {error}")),
        }
    }

    fn tell(&mut self, write: &Write) {
        self.changes += 1;
        say_write(write, self.args.dry_run);
    }

    fn tell_deleted(&mut self, what: &str) {
        self.changes += 1;
        say(&format!("{} {what}", if self.args.dry_run { "would delete" } else { "deleted" }));
    }

    fn left(&mut self, why: &str) {
        self.is_anything_left = true;
        say(&format!("warning: {why}"));
    }
}
