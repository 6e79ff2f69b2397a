//! `repair`: mends a certificate that the apiserver does not trust, so that tenants work again too.

use std::error::Error;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Client;
use tokio::time::{Instant, sleep};

use super::Outcome;
use super::output::say_write;
use super::output::{labelled, say, show_progress};
use crate::admission::message;
use crate::analysis::Criteria;
use crate::analysis::repair::{self, Addition, Plan, Restart, Secrets};
use crate::app::doctor::{self, Dialer, Options, Via};
use crate::app::trials;
use crate::config::Doctor;
use crate::controller::session;
use crate::controller::session::Session;
use crate::controller::temporary::Temporary;
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{Access, ApiError, raw};
use crate::model::record::Maker;
use crate::model::{Endpoint, Object, Place, Snapshot};
use crate::model::{Key, annotations};
use crate::plan::{Desired, Intent};
use crate::shell::program;
use crate::trust::Bundle;

/// Mend a webhook's certificate from the Secret that its pods mount (exit 0 mended or sound, 1 no safe repair)
///
/// It adds the Secret's CA to each caBundle that lacks it, and restarts the pods that serve a stale
/// certificate, one at a time. It shows the change and asks first.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The name of a webhook configuration, or of a CRD or an APIService that calls a Service
    name: String,
    /// Show the change, and make none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// How to reach the webhook's pods
    #[arg(long, value_name = "WAY", default_value = "auto")]
    via: Via,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard repair windows-gmsa-webhook --dry-run
  webhook-guard repair windows-gmsa-webhook";

/// For a pod's replacement to be ready.
const PATIENCE: Duration = Duration::from_secs(180);

struct Repair {
    args: Args,
    client: Client,
    criteria: Criteria,
    dialer: Dialer,
}

pub async fn run(args: Args) -> Outcome {
    let client = args.access.connect().await?;
    let criteria = doctor::criteria(None, Duration::ZERO, &args.access);
    let options = Options {
        via: args.via,
        timeout: Doctor::default().timeout.0,
        purpose: Purpose::Repair,
        progress: &|_| {},
    };
    let repair = Repair { dialer: Dialer::new(&client, &options).await, args, client, criteria };
    let plan = repair.plan().await?;
    show(&plan);
    let has_changes = !plan.additions.is_empty() || !plan.restarts.is_empty();
    if repair.args.dry_run {
        say(match (has_changes, plan.saw_certificate) {
            (true, _) => "This was a dry run, so nothing was changed.",
            (false, true) => "No change to make. A dry run does not try the apiserver's own call.",
            (false, false) => {
                "No safe repair: no endpoint showed a certificate. `doctor` says why."
            }
        });
        return Ok(plan.obstacles.is_empty() && (has_changes || plan.saw_certificate));
    }
    if has_changes && !(repair.args.yes || confirm()?) {
        return Err("nothing was changed".into());
    }
    for addition in &plan.additions {
        repair.add(addition).await?;
    }
    if !plan.additions.is_empty() {
        repair.mend_twins(&plan).await?;
    }
    for restart in &plan.restarts {
        if let Some(why) = repair.restart(restart).await? {
            say(&labelled("Stopped: ", &format!("{why}. No other pod was deleted.")));
            return Ok(false);
        }
    }
    Ok(plan.obstacles.is_empty() && repair.verify(has_changes).await?)
}

impl Repair {
    async fn look(&self) -> Result<Snapshot, Box<dyn Error>> {
        let mut snapshot =
            snapshot::load(&self.client, &self.criteria.policy, Purpose::Repair, &show_progress)
                .await?;
        let targets =
            Vec::from_iter(repair::callers(&snapshot, &self.args.name).into_iter().flatten());
        self.dialer.dial_all(&mut snapshot, &targets, &show_progress).await;
        show_progress("");
        match (targets.is_empty(), snapshot.unchecked.first()) {
            (true, Some(gap)) => Err(format!("{}: {}", gap.what, gap.why).into()),
            (true, None) => {
                Err(session::Error::unknown(&snapshot.configurations, &self.args.name).into())
            }
            (false, _) => Ok(snapshot),
        }
    }

    async fn plan(&self) -> Result<Plan, Box<dyn Error>> {
        let (snapshot, mut secrets) = (self.look().await?, Secrets::new());
        for targets in repair::callers(&snapshot, &self.args.name) {
            for (namespace, name) in repair::mounted(&snapshot, &targets) {
                let certificates = self.certificates(&namespace, &name).await?;
                secrets.insert((namespace, name), certificates);
            }
        }
        let mut plan = repair::plan(&snapshot, &self.criteria, &self.args.name, &secrets);
        plan.seen.extend(
            snapshot
                .unchecked
                .iter()
                .map(|gap| format!("could not read {}: {}", gap.what, gap.why)),
        );
        for restart in std::mem::take(&mut plan.restarts) {
            match self.refusal(&restart).await {
                Some(why) => plan.obstacles.push(why),
                None => plan.restarts.push(restart),
            }
        }
        Ok(plan)
    }

    /// The Secret's keys go no further than this.
    async fn certificates(&self, namespace: &str, name: &str) -> Result<Vec<Bundle>, ApiError> {
        let secret = match raw::get(&self.client, &raw::object("secrets", namespace, name)).await {
            Err(ApiError::NotFound(_)) => return Ok(Vec::new()),
            secret => secret?,
        };
        let files = secret["data"].as_object().into_iter().flat_map(|data| data.values());
        Ok(files
            .filter_map(|it| {
                Bundle::from_ca_bundle(&BASE64_STANDARD.decode(it.as_str()?).ok()?).ok()
            })
            .collect())
    }

    /// Why the pod's replacement might not be admitted.
    /// A direct twin has a copy of each bundle. Without a guard, nothing else would renew that.
    async fn mend_twins(&self, plan: &Plan) -> Result<(), Box<dyn Error>> {
        let mut session = Session::open(self.client.clone(), false).await?;
        let is_mended =
            |key: &Key| plan.additions.iter().any(|addition| addition.object == key.into());
        let keys = annotations::twinned(&session.cluster).filter(is_mended);
        let desired = Desired {
            intents: keys.map(|key| (key, Intent::Keep)).collect(),
            ..Desired::default()
        };
        session.converge(&desired, |write| say_write(write, false)).await?;
        Ok(())
    }

    async fn refusal(
        &self,
        Restart { pod, owner, creation, last_of, .. }: &Restart,
    ) -> Option<String> {
        let trying = async {
            trials::admit(&self.client, creation, &trials::pod_of(&self.client, owner).await?).await
        };
        let name = last_of.as_ref().unwrap_or(&self.args.name);
        let rescue = self.criteria.commands.rescue([name.as_str()], &Default::default());
        let Some(error) = trying.await.err().map(|it| it.to_string()) else {
            // That dry run was answered by the very pod that would be deleted.
            return last_of.as_ref().map(|name| format!(
                "pod {} is stale, but it is the last that answers for {name}, which would then refuse its replacement. Let that through first, and run this again:\n  {rescue}",
                pod.path()
            ));
        };
        let next = if message::is_failed_call(&error) {
            format!(". Let it through first, and run this again:\n  {rescue}")
        } else {
            String::new()
        };
        Some(format!(
            "pod {} is stale, but a dry run of its replacement failed: {error}{next}",
            pod.path()
        ))
    }

    async fn add(
        &self,
        Addition { object: Object { kind, name }, what, patch, undo, .. }: &Addition,
    ) -> Result<(), String> {
        let group = match *kind {
            "CustomResourceDefinition" => "apiextensions",
            "APIService" => "apiregistration",
            _ => "admissionregistration",
        };
        let path = raw::object(&format!("{}s.{group}.k8s.io", kind.to_lowercase()), "", name);
        raw::patch(&self.client, &path, patch)
            .await
            .map_err(|error| format!("could not {what}: {error}; run this again"))?;
        say(&labelled("Done:    ", &format!("{what}. To undo:\n  {undo}")));
        Ok(())
    }

    /// Returns why no further pod may be restarted.
    async fn restart(&self, restart: &Restart) -> Result<Option<String>, Box<dyn Error>> {
        let Restart { service, pod, .. } = restart;
        if let Some(why) = self.refusal(restart).await {
            return Ok(Some(why));
        }
        // A StatefulSet's pod comes back under its old name.
        let ready = async || {
            let backend = snapshot::backend(&self.client, service).await?;
            let uid = |it: &Endpoint| {
                backend
                    .pods
                    .iter()
                    .flatten()
                    .find(|pod| it.pod.as_ref().is_some_and(|it| it.1 == pod.metadata.name))
                    .map(|it| it.metadata.uid.clone())
            };
            Some(Vec::from_iter(
                backend
                    .ready_endpoints(service)?
                    .into_iter()
                    .filter_map(|it| Some((uid(&it)?, it))),
            ))
        };
        let before = ready().await.ok_or("its Service could not be read again")?;
        raw::delete(&self.client, &raw::object("pods", &pod.namespace, &pod.name), Some(&pod.uid))
            .await?;
        say(&format!(
            "Done:    delete pod {}. That cannot be undone; waiting for its replacement.",
            pod.path()
        ));
        let deadline = Instant::now() + PATIENCE;
        let new = loop {
            let mut now = ready().await.unwrap_or_default();
            let is_gone = now.iter().all(|(uid, _)| *uid != pod.uid);
            now.retain(|(uid, _)| before.iter().all(|(old, _)| old != uid));
            match now.pop().filter(|_| is_gone) {
                Some((_, endpoint)) => break Place::Endpoint(endpoint),
                None if Instant::now() > deadline => {
                    return Ok(Some(format!(
                        "no replacement was ready within {PATIENCE:?}; see its events"
                    )));
                }
                None => sleep(Duration::from_millis(500)).await,
            }
        };
        // With no readiness probe, a pod is ready before it listens.
        loop {
            let snapshot = self.look().await?;
            let mut callers = repair::callers(&snapshot, &self.args.name).into_iter();
            match callers.find_map(|targets| repair::served(&snapshot, &targets).remove(&new)) {
                Some((_, problem)) => {
                    return Ok(problem.map(|why| {
                        format!("its replacement, {new}, is not trusted either: {why}")
                    }));
                }
                None if Instant::now() > deadline => {
                    return Ok(Some(format!("its replacement, {new}, shows no certificate")));
                }
                None => sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Through the apiserver, on a new connection.
    async fn verify(&self, has_changed: bool) -> Outcome {
        let snapshot = self.look().await?;
        let originals =
            Vec::from_iter(snapshot.originals().filter(|it| it.key.name == self.args.name));
        let mut failures = Vec::new();
        let served = repair::callers(&snapshot, &self.args.name)
            .into_iter()
            .flat_map(|it| repair::served(&snapshot, &it));
        let served = Vec::from_iter(served);
        failures.extend(
            served.iter().filter_map(|(place, (_, problem))| {
                Some(format!("{place}: {}", problem.as_ref()?))
            }),
        );

        let mut witnesses = Temporary::new(&self.client)?;
        let heard = match witnesses.install(&originals).await {
            Ok(()) => witnesses
                .failures()
                .await
                .into_iter()
                .map(|(key, why)| format!("the apiserver's call to {key}: {why}"))
                .collect(),
            Err(error) => vec![format!("the apiserver's own call could not be tried: {error}")],
        };
        witnesses.remove().await.map_err(|error| {
            format!("a witness is left, which `release --all` removes: {error}")
        })?;
        failures.extend(heard);
        failures.extend(
            (originals.is_empty() && served.is_empty())
                .then(|| "no endpoint showed a certificate".into()),
        );

        failures.iter().for_each(|why| say(&labelled("Broken:  ", why)));
        let state = if has_changed { "Mended" } else { "Sound" };
        let flags = self.args.access.flags();
        say(&match (failures.is_empty(), originals.is_empty()) {
            (false, _) => format!(
                "No safe repair is known for that. For the cause: {} doctor{flags}",
                program()
            ),
            (true, false) => format!("{state}: the apiserver reaches and trusts the webhook."),
            (true, true) => format!(
                "{state}: each endpoint's certificate is trusted. The apiserver's own call was not tried."
            ),
        });
        let rescued = originals
            .iter()
            .find(|it| snapshot.record(&it.key).is_some_and(|it| it.made_by == Maker::Rescue));
        if let Some(it) = rescued.filter(|_| failures.is_empty()) {
            say(&format!(
                "To end its rescue: {}",
                self.criteria.commands.guard("rescue --undo", [&(&it.key).into()])
            ));
        }
        Ok(failures.is_empty())
    }
}

fn show(plan: &Plan) {
    plan.seen.iter().for_each(|line| say(&labelled("Seen:    ", line)));
    for Addition { what, owners, .. } in &plan.additions {
        say(&labelled("Change:  ", what));
        let warning = |owner| {
            labelled(
                "         ",
                &format!("{owner} would revert that, unless its source has this CA too"),
            )
        };
        owners.iter().for_each(|owner| say(&warning(owner)));
    }
    for Restart { pod, owner, .. } in &plan.restarts {
        say(&labelled(
            "Change:  ",
            &format!("delete pod {}; a dry run shows that {owner} can replace it", pod.path()),
        ));
    }
    plan.obstacles.iter().for_each(|why| say(&labelled("No safe repair: ", why)));
}

fn confirm() -> Result<bool, Box<dyn Error>> {
    if !std::io::stdin().is_terminal() {
        return Err("nothing was changed, since there is no terminal to ask on; give --yes to make these changes".into());
    }
    write!(std::io::stderr(), "Make these changes? [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}
