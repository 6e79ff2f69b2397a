//! `render`: prints a protection, for its owner to ship.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::CommandResult;
use super::output::{complain, read_config, say};
use crate::controller::session::{Request, RequestKind, Session};
use crate::k8s::Access;
use crate::k8s::write::manifest;
use crate::model::annotations::Canary;
use crate::model::conditions::{CONDITION, RENDERED, unsigned};
use crate::model::twin_state::TwinState;
use crate::model::{Condition, Configuration, Entry};
use crate::operations::guards::several_guards;

/// Print the twin and the match condition, for Git or a vendor's chart values
///
/// It reads the live configuration and changes nothing. Use it where the owner undoes every edit.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The name of a mutating or validating webhook configuration; both, where they share it
    name: String,
    /// Take the rules, and the guard's address, from this config
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The cluster.name of the guard that the twin should call, where the cluster has several
    #[arg(long, value_name = "NAME")]
    guard: Option<String>,
    /// Print one part only
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    #[command(flatten)]
    access: Access,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// The twin configurations
    Twin,
    /// The patches that add the condition to the originals
    Patch,
    /// A `matchConditions` list, for a chart that takes one
    Values,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard render my-webhook --only twin > twin.yaml
  webhook-guard render my-webhook --only patch > condition-patch.yaml
  webhook-guard render kyverno-resource-validating-webhook-cfg --only values";

pub async fn run(args: Args) -> CommandResult {
    let file = read_config(args.config.as_deref())?;
    let mut session = Session::open(args.access.connect().await?, true).await?;
    let guards = Vec::from_iter(Canary::all(&session.cluster).map(|(canary, _)| canary.guard));
    let configured = file.as_ref().and_then(|file| Some(&file.cluster.as_ref()?.name));
    match args.guard.as_ref() {
        Some(name) if !guards.contains(name) => return Err(no_such_guard(name, &guards).into()),
        Some(name) => session.see_only_guard(name),
        None if guards.len() < 2 => {}
        None if let Some(name) = configured.filter(|name| guards.contains(name)) => {
            session.see_only_guard(name)
        }
        None => return Err(several_guards(&guards).into()),
    }
    let keys = session.find(&[args.name])?;
    let (desired, unread) = session
        .protection(&Request { keys: &keys, file: file.as_ref(), kind: RequestKind::Render })
        .await?;
    if let Some(error) = &unread {
        complain(&format!(
            "warning: the rules may lack a CNI, a platform or another webhook's namespace: {error}"
        ))
    }
    let pairs = session.render(&desired)?;

    let mut documents = Vec::new();
    if args.only == Some(Part::Values) {
        let mut entries = pairs.iter().flat_map(|(_, original)| &original.entries);
        let entry = entries.next().ok_or("this configuration has no entries yet")?;
        let comment = "A running guard that lists this configuration makes the twin.";
        documents.push((comment.into(), json!({"matchConditions": [rendered(entry)]})));
    }
    if matches!(args.only, None | Some(Part::Twin)) {
        for (twin, _) in &pairs {
            let note = match TwinState::read(twin).map(|twin_state| twin_state.settings.address) {
                Ok(Some(_)) => "The guard fills in its caBundle.",
                _ => {
                    "No guard is known, so critical requests\n# will skip the webhook: render this again once one is installed."
                }
            };
            let comment = format!("The twin. Apply it first, and remove it last. {note}");
            documents.push((comment, manifest(twin)));
        }
    }
    if matches!(args.only, None | Some(Part::Patch)) {
        for (_, original) in &pairs {
            let comment = "A patch to the original: for kustomize, or `kubectl patch --patch-file`.\n# It repeats the owner's own conditions, since kustomize replaces that list: render it again when they change.";
            documents.push((comment.into(), patch(original)));
        }
    }
    let yaml = |(comment, document): (String, Value)| {
        serde_saphyr::to_string(&document).map(|yaml| format!("# {comment}\n{yaml}"))
    };
    say(documents.into_iter().map(yaml).collect::<Result<Vec<_>, _>>()?.join("---\n").trim_end());
    Ok(true)
}

fn no_such_guard(name: &str, guards: &[String]) -> String {
    match guards {
        [] => format!(
            "there is no guard named {name} in this cluster; drop --guard, or give --config"
        ),
        _ => format!("there is no guard named {name}; this cluster has {}", guards.join(", ")),
    }
}

fn patch(original: &Configuration) -> Value {
    let mut patch = manifest(original);
    patch["metadata"] = json!({"name": original.key.name});
    let entry = |entry: &Entry| json!({"name": entry.name, "matchConditions": conditions(entry)});
    patch["webhooks"] = original.entries.iter().map(entry).collect();
    patch
}

fn conditions(entry: &Entry) -> Vec<Condition> {
    let theirs = entry.match_conditions.iter().filter(|condition| condition.name != CONDITION);
    theirs.cloned().chain(rendered(entry)).collect()
}

fn rendered(entry: &Entry) -> Option<Condition> {
    Some(Condition::new(RENDERED, unsigned(entry.condition(CONDITION)?).into()))
}
