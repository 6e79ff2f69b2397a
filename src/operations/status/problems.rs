//! What needs a person, each with a command to paste. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::admin::impact::Impact;
use crate::admin::{OverrideStatus, Status};
use crate::analysis::{Commands, Severity};
use crate::audit::Listing;
use crate::backend::CutShort;
use crate::controller::{ApiserverView, ClusterStatus, Protection, View};
use crate::plan::State;
use crate::shell::{program, shell_word};
use crate::text::{ago, counted, first_few, sentence};

#[derive(Debug)]
pub struct Problem {
    /// An error is broken now, and a warning is a risk.
    pub severity: Severity,
    pub text: String,
    pub commands: Vec<String>,
}

/// Commands that reach the same cluster and the same guard as `status` did.
pub struct Suggestions {
    pub commands: Commands,
    pub list_guards: String,
    pub inspect_guard: String,
}

/// What to run for a problem that several webhooks may share.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Remedy {
    Repair,
    Paste(Vec<String>),
}

/// How many webhooks one sentence names.
const NAMED: usize = 4;

impl Problem {
    fn error(text: String, command: &str) -> Self {
        Self { severity: Severity::Error, text: sentence(&text), commands: vec![command.into()] }
    }

    pub(super) fn warning(text: String, command: &str) -> Self {
        Self { severity: Severity::Warning, ..Self::error(text, command) }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        self.commands.iter().try_for_each(|command| write!(f, "\n  {command}"))
    }
}

impl Serialize for Problem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Suggestions {
    /// One of the guard's own commands. `words` are ours.
    pub fn run(&self, words: &str) -> String {
        format!("{} {words}{}", program(), self.commands.flags)
    }
}

pub(super) fn blocked(names: &BTreeSet<String>, suggestions: &Suggestions) -> Problem {
    let text = format!(
        "The cluster cannot heal by itself, since what it needs in order to recover is refused by {}. This lets critical requests through. With several names, it also lets through every request in each one's own namespace. Other requests stay blocked:",
        first_few(names, NAMED)
    );
    let command = suggestions.commands.rescue(names.iter().map(String::as_str), &BTreeSet::new());
    Problem::error(text, &command)
}

/// `is_freed` says that critical requests get past every webhook that is failing.
pub(super) fn no_guard(is_freed: bool, suggestions: &Suggestions) -> Problem {
    let mut commands = vec![suggestions.run("doctor"), suggestions.list_guards.clone()];
    let text = if is_freed {
        "No replica of the guard is running. Critical requests get through already, so its pods can start. These show why the webhooks are down, and whether the guard is back:"
    } else {
        commands.insert(0, suggestions.run("rescue --broken"));
        "No replica of the guard is running. If a webhook keeps its pods or the CNI's from starting, the first command lets critical requests through. The others show why a webhook is down, and whether the guard is back:"
    };
    Problem { severity: Severity::Error, text: text.into(), commands }
}

/// A server's entries mostly fail together, so webhooks with the same problem share one text.
pub(super) fn of_webhooks(
    impacts: &[Impact<'_>],
    suggestions: &Suggestions,
    now: Timestamp,
) -> Vec<Problem> {
    let mut sharing = BTreeMap::<_, BTreeSet<&str>>::new();
    for impact in impacts {
        for found in of_webhook(impact, suggestions, now) {
            sharing.entry(found).or_default().insert(impact.name());
        }
    }
    let problem = |((severity, text, remedy), names): ((_, String, _), BTreeSet<&str>)| Problem {
        severity,
        text: sentence(&format!("{}: {text}", first_few(&names, NAMED))),
        commands: match remedy {
            Remedy::Repair => vec![suggestions.commands.repair(names.first().unwrap_or(&""))],
            Remedy::Paste(commands) => commands,
        },
    };
    sharing.into_iter().map(problem).sorted_by(|a, b| a.text.cmp(&b.text)).collect()
}

fn of_webhook(
    impact: &Impact<'_>,
    suggestions: &Suggestions,
    now: Timestamp,
) -> Vec<(Severity, String, Remedy)> {
    let route = impact.route;
    let kubectl = |words: &str| {
        impact.namespace().map(|namespace| suggestions.commands.kubectl(namespace, words))
    };
    let diagnose = || {
        Remedy::Paste(
            kubectl("get pods -o wide").into_iter().chain([suggestions.run("doctor")]).collect(),
        )
    };
    let view = impact.apiserver.map(|view| view.state);
    let told = impact.apiserver.and_then(|view| view.cause.as_deref()).unwrap_or_default();
    let mut found = Vec::from_iter(match (&route.certificate.problem, &route.cause) {
        // It works for the apiserver, whatever the guard's own calls show.
        _ if view == Some(View::Alone) => return Vec::new(),
        (Some(problem), _) => {
            let text = format!("{}. {}", problem.summary(), problem.cure);
            let remedy = if impact.protection.is_some() { Remedy::Repair } else { diagnose() };
            Some((Severity::Error, text, remedy))
        }
        (None, Some(cause)) => Some((Severity::Error, format!("it is down: {cause}"), diagnose())),
        _ if view == Some(View::Unreachable) => {
            let text = format!(
                "the apiserver cannot call it, though the guard can: {told}. Check the path from the control plane to its pods"
            );
            Some((Severity::Error, text, diagnose()))
        }
        _ if view == Some(View::Failing) => {
            let text = "a call by the apiserver has failed within the last minute. Read the webhook's log; a client's own short timeout can cause this too";
            Some((Severity::Warning, text.into(), diagnose()))
        }
        _ => None,
    });
    for endpoint in &route.endpoints {
        let (Some(cause), true) = (&endpoint.cause, route.healthy) else { continue };
        let pod = endpoint.pod.as_ref().map(|pod| format!(" (pod {pod})")).unwrap_or_default();
        let text = format!(
            "the endpoint {}{pod} is down, and the apiserver's calls may still go there: {cause}",
            endpoint.address
        );
        let logs =
            endpoint.pod.as_ref().and_then(|pod| kubectl(&format!("logs pod/{}", shell_word(pod))));
        found.push((
            Severity::Warning,
            text,
            logs.map_or_else(diagnose, |command| Remedy::Paste(vec![command])),
        ));
    }
    if let Some(CutShort { at, waited_seconds, took_seconds }) = &route.cut_short {
        let text = format!(
            "{}, a request was bypassed after {waited_seconds}s, and the webhook answered it after {took_seconds:.1}s, within its own timeout. If it is often that slow, raise or remove maxWait; on a static route, add 2s to timeoutSeconds",
            ago(*at, now)
        );
        found.push((Severity::Warning, text, Remedy::Paste(vec![suggestions.run("report --all")])));
    }
    found
}

pub(super) fn of_guard(status: &Status, suggestions: &Suggestions) -> Vec<Problem> {
    let inspect = &suggestions.inspect_guard;
    let mut problems = Vec::new();
    for problem in &status.config_problems {
        let text = format!(
            "The guard runs on its last good config, and would not survive a restart: {problem}"
        );
        problems.push(Problem::error(text, inspect));
    }
    for check in &status.certificate.checks {
        let Some(problem) = &check.problem else { continue };
        let text = format!(
            "The guard's own certificate is not trusted by {}: {}. {}",
            check.source,
            problem.summary(),
            problem.cure
        );
        problems.push(Problem::error(text, inspect));
    }
    if let Some(held) = &status.certificate.held_back {
        let text = format!(
            "The guard's new certificate is held back until {} trusts it: {}. {}",
            held.source,
            held.problem.summary(),
            held.problem.cure
        );
        problems.push(Problem::warning(text, inspect));
    }
    problems
        .extend(status.cluster.iter().flat_map(|cluster| of_cluster(status, cluster, suggestions)));
    for found in &status.denial_loops {
        let cure =
            found.cure.as_deref().unwrap_or("Fix the object or the policy that the denial names.");
        let subject = &found.subject;
        let text = format!(
            "Denial loop on {}: {} was denied {subject} {} times since {}.\nDenial:\n  {}\nCure: {cure}",
            subject.route,
            subject.user,
            found.count,
            found.since.strftime("%Y-%m-%dT%H:%M:%SZ"),
            found.denial
        );
        let events = suggestions
            .commands
            .kubectl(&subject.namespace, "get events --field-selector type=Warning");
        // The cure may end in YAML, after which a command would look like more of it.
        problems.push(Problem::warning(format!("{text}\nTo see what is stuck:"), &events));
    }
    for OverrideStatus { name, expired, idle, .. } in &status.overrides {
        let text = match idle {
            _ if *expired => format!("The override {name} has expired; remove it from the config"),
            Some(why) => format!("The override {name} can never apply: {why}"),
            None => continue,
        };
        problems.push(Problem::warning(text, inspect));
    }
    if let Some(record) = &status.record {
        let unwritten = record.problem.iter().chain(&record.event_problem);
        problems.extend(unwritten.map(|text| Problem::warning(text.clone(), inspect)));
        if record.lost_rechecks > 0 {
            let text = format!(
                "Nobody has asked the webhook about {} that bypassed it, since a replica of the guard stopped first. Once the webhook is back:",
                counted(record.lost_rechecks, "request")
            );
            problems.push(Problem::warning(text, &suggestions.run("report --recheck")));
        }
    }
    let findings = status.doctor.iter().flat_map(|digest| &digest.findings);
    for found in findings.filter(|found| found.severity == Severity::Error) {
        let text = format!("{} on {} {}: {}", found.code, found.kind, found.name, found.summary);
        problems.push(Problem::error(text, &suggestions.run("doctor")));
    }
    problems
}

fn of_cluster(status: &Status, cluster: &ClusterStatus, suggestions: &Suggestions) -> Vec<Problem> {
    let mut problems = Vec::new();
    let rings = Vec::from_iter(cluster.cycles.iter().map(ToString::to_string));
    for text in cluster.problems.iter().filter(|text| !rings.contains(text)) {
        let is_unreached = cluster.reachable == Some(false);
        let severity = if is_unreached { Severity::Error } else { Severity::Warning };
        problems
            .push(Problem { severity, ..Problem::error(text.clone(), &suggestions.inspect_guard) });
    }
    for text in rings {
        let text = format!("{text}\nTo see whether the cluster would then recover:");
        problems.push(Problem::warning(text, &suggestions.run("drill")));
    }
    // An aggregated API that skips verification has no route, and only the apiserver's word.
    let has_route =
        |view: &ApiserverView| status.routes.iter().any(|route| route.name == view.route);
    for view in
        cluster.apiserver.iter().filter(|view| view.state == View::Unreachable && !has_route(view))
    {
        let text = format!(
            "{}: {}",
            view.route.configuration(),
            view.cause.as_deref().unwrap_or_default()
        );
        problems.push(Problem::error(text, &suggestions.run("doctor")));
    }
    for protection in &cluster.protection {
        let Protection { configuration, state, why, warnings, .. } = protection;
        let is_in_ring =
            cluster.cycles.iter().any(|ring| ring.configurations.contains(configuration));
        // The ring has its own problem above, and `pending` passes by itself.
        let is_told = protection.is_fine()
            || *state == State::Pending
            || *state == State::Partial && is_in_ring;
        if *state == State::Observed && protection.lifeline == Some(false) {
            let text = format!(
                "{configuration} is only watched, and would stop a cold start. This prints the values that protect it:"
            );
            problems.push(Problem::warning(text, &suggestions.run("drill")));
        }
        let shortfall = (!is_told).then_some(why);
        for text in warnings.iter().chain(shortfall) {
            let text = format!("{configuration} ({}): {text}", state.as_ref());
            problems.push(Problem::warning(text, &suggestions.run("drill")));
        }
    }
    problems
}

pub(super) fn notes(statuses: &[&Status], ledger: &Listing) -> Vec<String> {
    let mut notes = Vec::new();
    for cluster in statuses.iter().flat_map(|status| &status.cluster) {
        if cluster.discovery_off {
            notes.push(
                "Discovery is off, so a webhook that is not listed here is not protected.".into(),
            );
        }
        if !cluster.excluded.is_empty() {
            let names = first_few(&cluster.excluded, NAMED);
            notes
                .push(format!("These are excluded from discovery, and so not protected: {names}."));
        }
        let pending = cluster
            .protection
            .iter()
            .filter(|protection| protection.state == State::Pending && !protection.engaged);
        notes
            .extend(pending.map(|listed| {
                format!("{} is being set up: {}.", listed.configuration, listed.why)
            }));
        notes.extend(cluster.unseen.iter().map(|what| format!("The guard cannot see {what}.")));
    }
    let admitted = ledger.bypasses.iter().filter(|entry| !entry.dry_run);
    let admitted =
        admitted.fold(ledger.dropped.count, |sum, entry| sum.saturating_add(entry.count));
    if admitted > 0 {
        let has_record = statuses.iter().any(|status| status.record.is_some());
        let command = if has_record { "report" } else { "status --verbose" };
        notes.push(format!(
            "The guard has admitted {} without a webhook's consent; see `webhook-guard {command}`.",
            counted(admitted, "request")
        ));
    }
    notes.into_iter().unique().collect()
}
