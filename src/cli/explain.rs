//! `explain`: which rule makes a request critical.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::CommandResult;
use super::output::{labelled, read_config, read_input, say};
use crate::admission::{Envelope, Operation};
use crate::analysis::{implied_groups, is_cluster_scoped, known_resources};
use crate::model::matching::split_subresource;
use crate::policy::{Installed, Policy, Rules, builtin, cel};
use crate::text::{self, printable};

/// Say whether a request is critical, and by which rule (exit 0 critical, 1 ordinary)
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("subject").required(true))]
pub struct Args {
    /// An AdmissionReview in JSON, or - for standard input
    #[arg(group = "subject")]
    review: Option<PathBuf>,
    /// Or a request by this user, with --verb and --resource
    #[arg(long, group = "subject", requires_all = ["verb", "resource"])]
    user: Option<String>,
    /// What the user does
    #[arg(long, requires = "user", ignore_case = true)]
    verb: Option<Verb>,
    /// Such as pods, deployments.apps or nodes/status
    #[arg(long, requires = "user")]
    resource: Option<String>,
    /// Leave it out for what is cluster-scoped
    #[arg(short, long, requires = "user")]
    namespace: Option<String>,
    /// One of the user's groups, beyond those that its name implies. May be repeated
    #[arg(long, requires = "user")]
    group: Vec<String>,
    /// Use the rules that the config has for this webhook configuration
    #[arg(long, value_name = "NAME", requires = "config")]
    webhook: Option<String>,
    /// Use this config's rules instead of the default presets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the presets
    #[arg(long, group = "subject")]
    presets: bool,
    /// Print the rules as a CEL expression that is true for critical requests
    #[arg(long, group = "subject")]
    cel: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Verb {
    Create,
    #[value(alias = "patch")]
    Update,
    Delete,
    Connect,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard explain --user alice --verb create --resource pods -n kube-system
  webhook-guard explain review.json
  webhook-guard explain --config guard.yaml - < review.json
  webhook-guard explain --presets";

pub fn run(args: Args) -> CommandResult {
    let coverage = read_config(args.config.as_deref())?.unwrap_or_default().coverage();
    let own = args.webhook.as_ref().and_then(|name| coverage.named(name)?.critical.clone());
    let policy = Policy { critical: own.unwrap_or(coverage.policy.critical), ..coverage.policy };
    let rules = policy.rules(&Installed::default());
    let request = match (&args.review, &args.user) {
        (Some(path), _) => {
            let bytes = read_input(path)?;
            let blame = |why: &dyn std::fmt::Display| format!("{}: {why}", path.display());
            let text = text::decode_strictly(&bytes).map_err(|why| blame(&why))?;
            Envelope::read_whole(text.as_bytes()).map_err(|why| blame(&why))?
        }
        (None, Some(user)) => of_flags(&args, user, &rules),
        (None, None) => {
            say(&if args.cel {
                cel::critical(&rules)
            } else {
                builtin::source().trim_end().to_owned()
            });
            return Ok(true);
        }
    };

    let place = if request.namespace.is_empty() {
        "cluster-scoped".into()
    } else {
        format!("in {}", request.namespace)
    };
    let described =
        format!("{} {}, {place}, by {}", request.operation, request.resource, request.user);
    let described = printable(&described);
    let criticality = rules.classify(&request);
    say(&match criticality {
        Some(criticality) => {
            format!("critical, by the rule {}: {described}", rules.name(criticality))
        }
        None => match rules.exception(&request) {
            Some(exception) => {
                format!("ordinary, by the exception {}: {described}", exception.name)
            }
            None if (Rules { machines: None, ..rules.clone() }).classify(&request).is_some() => {
                format!(
                    "ordinary, since `people` is false and this user is no machine: {described}"
                )
            }
            None => format!("ordinary, since no rule matches: {described}"),
        },
    });
    if criticality.is_none()
        && let Some(rule) = where_installed(&policy, &request)
    {
        say(&labelled(
            "",
            &format!(
                "It is critical by the rule {rule} in a cluster where that CNI or platform is found, or if critical.presets names it."
            ),
        ));
    }
    Ok(criticality.is_some())
}

fn of_flags(args: &Args, user: &str, rules: &Rules) -> Envelope {
    let operation = match args.verb {
        Some(Verb::Create) | None => Operation::Create,
        Some(Verb::Update) => Operation::Update,
        Some(Verb::Delete) => Operation::Delete,
        Some(Verb::Connect) => Operation::Connect,
    };
    let resource = spelled_out(&args.resource.as_deref().unwrap_or_default().to_lowercase(), rules);
    let (whole, subresource) = split_subresource(&resource);
    // RBAC calls these `create` or `get`, and admission calls them CONNECT.
    let connects = ["exec", "attach", "portforward", "proxy"].contains(&subresource);
    let operation = if connects { Operation::Connect } else { operation };
    // As in kubectl, the namespace is ignored for a cluster-scoped resource.
    let namespace = if is_cluster_scoped(whole) { None } else { args.namespace.as_deref() };
    let groups = implied_groups(user).into_iter().chain(args.group.clone()).collect();
    Envelope {
        groups,
        ..Envelope::sample(user, operation, &resource, namespace.unwrap_or_default())
    }
}

/// `lease` and `leases` are `leases.coordination.k8s.io`, as they are to kubectl.
fn spelled_out(typed: &str, rules: &Rules) -> String {
    let lists = rules.list.iter().chain(&rules.except).flat_map(|rule| &rule.resources);
    let known = lists.flat_map(|list| list.iter()).map(|pattern| pattern.as_str());
    let mut known = BTreeSet::from_iter(known.filter_map(|resource| resource.split('/').next()));
    known.extend(
        known_resources().filter_map(|resource| -> Option<&str> { resource.split('/').next() }),
    );
    let (name, rest) = typed.split_at(typed.find('/').unwrap_or(typed.len()));
    let is_meant = |resource: &&&str| {
        resource
            .split('.')
            .next()
            .is_some_and(|plural| plural == name || plural.strip_suffix('s') == Some(name))
    };
    format!("{}{rest}", known.iter().find(is_meant).unwrap_or(&name))
}

/// The rule that would hold where some CNI or platform is found.
fn where_installed(policy: &Policy, request: &Envelope) -> Option<String> {
    let rules = policy.rules(&Installed::everything());
    rules.classify(request).map(|criticality| rules.name(criticality).to_owned())
}
