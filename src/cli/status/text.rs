//! The one screen of `status`: the answers, a line for each webhook, and the problems.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::admin::Status;
use crate::cli::output::{
    BAD, GOOD, UNKNOWN, WARNING, bullet, labelled, mark, paragraphs, section, titled,
};
use crate::operations::status::overview::{Blocked, ColdStart, Overview, Webhook, WebhookHealth};
use crate::operations::status::stored::Stored;
use crate::text::{ago, counted, elapsed, excerpt, first_few};

/// A mark, and what follows the question.
type Answer = (&'static str, String);

/// Webhooks with nothing wrong are left out beyond this many lines, so that the problems stay in sight.
const ROWS: usize = 15;

pub fn of_cluster(stored: &Stored, overview: &Overview, is_verbose: bool) -> String {
    let heard = stored.replicas.first().map_or(stored.now, |replica| replica.seen);
    let heard = ago(heard, stored.now);
    let guard = match stored.running().count() {
        0 => (BAD, format!("No replica is running. The last was heard from {heard}.")),
        count => (GOOD, format!("{} running, last heard from {heard}.", counted(count, "replica"))),
    };
    render(overview, guard, is_verbose, stored.now)
}

pub fn of_replica(
    status: &Status,
    overview: &Overview,
    is_verbose: bool,
    now: Timestamp,
) -> String {
    let guard = if status.ready {
        (GOOD, "This replica is ready. `webhook-guard status --cluster` shows all of them.".into())
    } else {
        (WARNING, "This replica is not ready: it is starting or stopping.".into())
    };
    render(overview, guard, is_verbose, now)
}

/// For a fleet's table.
pub fn summary(overview: &Overview) -> String {
    let names = |names: &BTreeSet<String>| first_few(names, 2);
    match (&overview.blocked, overview.problems.first()) {
        (Blocked::Yes(down), ..) => format!("BLOCKED by {}", names(down)),
        (Blocked::Partly(down), ..) => format!("Only critical requests get past {}", names(down)),
        (.., Some(problem)) => problem.text.lines().next().unwrap_or_default().into(),
        (.., None) => no_problems(overview),
    }
}

fn render(overview: &Overview, guard: Answer, is_verbose: bool, now: Timestamp) -> String {
    let answers = [
        ("Blocked now:", blocked(&overview.blocked)),
        ("Cold start:", cold_start(&overview.cold_start)),
        ("Guard:", guard),
    ];
    let answer = |(question, (mark, text)): (&str, Answer)| {
        labelled(&format!("{mark} {question:13}"), &text)
    };
    let problems = overview.problems.iter();
    let problems = problems.map(|problem| {
        labelled(&format!("{} ", mark(Some(problem.severity))), &problem.to_string())
    });
    let problems = if overview.problems.is_empty() {
        no_problems(overview) + "."
    } else {
        section("Problems:", problems)
    };
    paragraphs([
        answers.map(answer).join("\n"),
        webhooks(&overview.webhooks, if is_verbose { usize::MAX } else { ROWS }, now),
        problems,
        section("Notes:", overview.notes.iter().map(|note| bullet(note))),
    ])
}

fn no_problems(overview: &Overview) -> String {
    match (&overview.blocked, &overview.cold_start) {
        (Blocked::No, ColdStart::Recovers) => "No problems".into(),
        _ => "No problems, as far as the guard can see".into(),
    }
}

fn blocked(blocked: &Blocked) -> Answer {
    match blocked {
        Blocked::No => (GOOD, "No. No admission webhook is known to be refusing requests.".into()),
        Blocked::Perhaps(faulty) => (
            WARNING,
            format!(
                "Perhaps. Some of the apiserver's calls to {} fail, and those requests are refused.",
                first_few(faulty, 3)
            ),
        ),
        Blocked::Partly(down) => (
            BAD,
            format!(
                "Partly. {} down. Critical requests (kube-system, the CNI, nodes) get through, and others that need it are refused.",
                subject(down)
            ),
        ),
        Blocked::Yes(down) => {
            (BAD, format!("YES. {} down, and the cluster cannot heal by itself.", subject(down)))
        }
        Blocked::Unknown => (UNKNOWN, "Not known. `webhook-guard doctor` checks that.".into()),
    }
}

fn cold_start(cold_start: &ColdStart) -> Answer {
    match cold_start {
        ColdStart::Recovers => {
            (GOOD, "Recovers. If every pod were lost, no webhook would stop the restart.".into())
        }
        ColdStart::RecoversAsFarAsSeen => (
            UNKNOWN,
            "Nothing that the guard sees would stop it. `webhook-guard drill` checks the rest."
                .into(),
        ),
        ColdStart::Blocked(by) => (
            WARNING,
            format!(
                "Does NOT recover. If every pod were lost, {} would stop the restart.",
                first_few(by, 3)
            ),
        ),
        ColdStart::Unknown => (UNKNOWN, "Not known. `webhook-guard drill` checks that.".into()),
    }
}

fn subject(names: &BTreeSet<String>) -> String {
    format!("{} {}", first_few(names, 3), if names.len() == 1 { "is" } else { "are" })
}

fn webhooks(all: &[Webhook], limit: usize, now: Timestamp) -> String {
    let mark = |webhook: &Webhook| match webhook.health {
        WebhookHealth::Down(_) => BAD,
        WebhookHealth::SomeCallsFail | WebhookHealth::SomePodsDown { .. } => WARNING,
        WebhookHealth::Up | WebhookHealth::Unknown if webhook.falls_short => WARNING,
        WebhookHealth::Up | WebhookHealth::Unknown => GOOD,
    };
    let row = |webhook: &Webhook| {
        let health = match webhook.health {
            WebhookHealth::Down(Some(Reverse(since))) => {
                format!("DOWN for {}", elapsed(since, now))
            }
            WebhookHealth::Down(None) => "DOWN".into(),
            WebhookHealth::SomeCallsFail => "some calls fail".into(),
            WebhookHealth::SomePodsDown { down, all } => format!("{} of {all} up", all - down),
            WebhookHealth::Up => "up".into(),
            WebhookHealth::Unknown => "-".into(),
        };
        [
            format!("{} {}", mark(webhook), excerpt(&webhook.name, 50)),
            health,
            webhook.protection.into(),
        ]
    };
    let shown = all.iter().filter(|webhook| mark(webhook) != GOOD).count().max(limit);
    let table = titled(["  WEBHOOK", "HEALTH", "PROTECTION"], all.iter().take(shown).map(row));
    match all.len().saturating_sub(shown) {
        0 => table,
        more => format!("{table}\n  and {more} more with nothing wrong; --verbose lists them"),
    }
}
